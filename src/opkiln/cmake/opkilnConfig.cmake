# find_package(opkiln): a library that links to opkiln::op can include <opkiln/op.h>.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

get_filename_component(opkiln_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
if(NOT TARGET opkiln::op)
  add_library(opkiln::op INTERFACE IMPORTED)
  set_target_properties(
    opkiln::op PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${opkiln_INCLUDE_DIR}"
    INTERFACE_COMPILE_FEATURES cxx_std_17
    INTERFACE_LINK_LIBRARIES Threads::Threads)
endif()
