"""Linux: ELF files, glibc's dynamic linker, and the flags of GNU-style linkers."""
