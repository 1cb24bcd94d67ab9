// A plugin for gcc: `#pragma opkiln instantiate` does what clang's -fpch-instantiate-templates does.
// It uses no structure of gcc's, so it needs none of its headers. If a function is gone, it fails to load.
struct cpp_reader;
void c_register_pragma(const char* space, const char* name, void (*handler)(cpp_reader*));
void instantiate_pending_templates(int retries);

int plugin_is_GPL_compatible;

extern "C" int plugin_init(void*, void*) {
  c_register_pragma("opkiln", "instantiate", [](cpp_reader*) { instantiate_pending_templates(0); });
  return 0;
}
