# Finds Python, and makes the torch that it imports the one to build against.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

if(NOT Torch_ROOT)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE Torch_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT Torch_ROOT)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install it first.")
  endif()
endif()
