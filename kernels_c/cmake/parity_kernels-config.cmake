# find_package(parity_kernels) gives parity_kernels::shared, and parity_kernels::static if the dispatching build is
# installed. Paths are relative to this file, so the prefix may be moved.
get_filename_component(_parity_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_parity_prefix "${_parity_prefix}/../../.." ABSOLUTE)

if(NOT TARGET parity_kernels::shared)
  add_library(parity_kernels::shared SHARED IMPORTED)
  set_target_properties(parity_kernels::shared PROPERTIES
    IMPORTED_LOCATION "${_parity_prefix}/lib/libparity_kernels.so"
    IMPORTED_SONAME libparity_kernels.so
    INTERFACE_INCLUDE_DIRECTORIES "${_parity_prefix}/include")
endif()

if(NOT TARGET parity_kernels::static AND EXISTS "${_parity_prefix}/lib/libparity_kernels.a")
  add_library(parity_kernels::static STATIC IMPORTED)
  set_target_properties(parity_kernels::static PROPERTIES
    IMPORTED_LOCATION "${_parity_prefix}/lib/libparity_kernels.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_parity_prefix}/include"
    INTERFACE_COMPILE_DEFINITIONS PARITY_PREFIXED_ONLY
    INTERFACE_LINK_LIBRARIES "m;-pthread")
endif()

foreach(_parity_kind IN LISTS parity_kernels_FIND_COMPONENTS)
  if(TARGET parity_kernels::${_parity_kind})
    set(parity_kernels_${_parity_kind}_FOUND TRUE)
  elseif(parity_kernels_FIND_REQUIRED_${_parity_kind})
    set(parity_kernels_FOUND FALSE)
    set(parity_kernels_NOT_FOUND_MESSAGE
      "It has no component ${_parity_kind}. There is `shared`, and `static` after `make install` without ISA=.")
  endif()
endforeach()
unset(_parity_prefix)
