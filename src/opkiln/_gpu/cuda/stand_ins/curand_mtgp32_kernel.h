// clang includes this header, and needs nothing from it. It is found only if the toolkit has none.
