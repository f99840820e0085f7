# The kernels alone, as the static library `kernels`.
find_package(Threads REQUIRED)
add_library(kernels STATIC dispatch.cpp memory.cpp pool.cpp)
target_compile_features(kernels PUBLIC cxx_std_20)
target_link_libraries(kernels PUBLIC Threads::Threads)
target_include_directories(kernels INTERFACE ..)

function(add_build name)
  add_library(${name} OBJECT build.cpp)
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_compile_definitions(${name} PRIVATE RUNNER_BUILD=${name} RUNNER_${name})
  # A multiply and an add are fused only where the source says so: every tile rounds alike.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_build(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_build(avx2 -mavx2 -mfma -mf16c)
  add_build(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_build(neon)
  add_build(neon_dot -march=armv8.2-a+dotprod)
endif()
