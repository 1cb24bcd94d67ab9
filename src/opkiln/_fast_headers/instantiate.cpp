// A plugin for gcc: `#pragma opkiln instantiate` does what clang's -fpch-instantiate-templates does.
// It uses no structure of gcc's, so it needs none of its headers. If a function is gone, it fails to load.
struct cpp_reader;
void c_register_pragma(const char* space, const char* name, void (*handler)(cpp_reader*));
void instantiate_pending_templates(int retries);

int plugin_is_GPL_compatible;

// The start of gcc's plugin_gcc_version.
struct Version {
  const char* number;
};

extern "C" int plugin_init(void*, Version* gcc) {
  // Any release may change what these functions need. It has been tested with 11 to 15.
  if (gcc->number[0] != '1' || gcc->number[1] < '1' || gcc->number[1] > '5') return 1;
  c_register_pragma("opkiln", "instantiate", [](cpp_reader*) { instantiate_pending_templates(0); });
  return 0;
}
