# Settings that all of the project's targets share.

# Applies the project's compiler options. They are the same everywhere, or the precompiled header
# would be refused.
function(isograd_target target)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF DEFINE_SYMBOL "")
  # Fused multiply-adds would round differently from LibTorch's own sums.
  target_compile_options(${target} PRIVATE
    -fPIC -ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers -Winvalid-pch)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  if(ISOGRAD_WARNINGS_AS_ERRORS)
    target_compile_options(${target} PRIVATE -Werror)
  endif()
  if(ISOGRAD_SANITIZE)
    # The vptr check needs type information that LibTorch does not export.
    target_compile_options(${target} PRIVATE -fsanitize=address,undefined -fno-sanitize=vptr
      -fno-sanitize-recover=all -fno-omit-frame-pointer)
    target_link_options(${target} PUBLIC -fsanitize=address,undefined)
  endif()
endfunction()

# As isograd_target, for a target that includes LibTorch: adds the precompiled header.
function(isograd_torch_target target)
  isograd_target(${target})
  target_precompile_headers(${target} REUSE_FROM isograd_precompiled)
endfunction()

file(CONFIGURE OUTPUT precompiled.cpp CONTENT "")
add_library(isograd_precompiled OBJECT ${PROJECT_BINARY_DIR}/precompiled.cpp)
isograd_target(isograd_precompiled)
target_link_libraries(isograd_precompiled PRIVATE isograd::torch)
target_precompile_headers(isograd_precompiled PRIVATE <torch/torch.h>)
