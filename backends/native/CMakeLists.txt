cmake_minimum_required(VERSION 3.25)
project(runner_native LANGUAGES CXX)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
foreach(package nanobind mlx)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE ${package}_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endforeach()
find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_folder}/cmake" NO_DEFAULT_PATH)
find_library(mlx_library mlx REQUIRED PATHS "${mlx_folder}/lib" NO_DEFAULT_PATH NO_CACHE)

add_subdirectory(kernels)

# The domain lets this module take and return the arrays of `mlx.core`.
nanobind_add_module(_native NB_STATIC NB_DOMAIN mlx NOMINSIZE
  binding/engine.cpp binding/module.cpp binding/primitive.cpp binding/process.cpp
  binding/program.cpp)
target_include_directories(_native SYSTEM PRIVATE "${mlx_folder}/include")
target_link_libraries(_native PRIVATE kernels "${mlx_library}")

if(APPLE)
  set(origin "@loader_path")
else()
  set(origin "$ORIGIN")
endif()
set_target_properties(_native PROPERTIES INSTALL_RPATH "${origin}/../../mlx/lib")
install(TARGETS _native LIBRARY DESTINATION runner/backends)
