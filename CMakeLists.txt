cmake_minimum_required(VERSION 3.22)
project(fastctc LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# On Linux the module shares torch's libgomp and so its thread pool. On macOS a second OpenMP
# runtime beside torch's aborts the process, so the kernels run on one thread there.
if(NOT APPLE)
  find_package(OpenMP)
endif()

include_directories(csrc)

# NO_EXTRAS turns link-time optimisation off: it could move code between instruction sets.
pybind11_add_module(_cpu NO_EXTRAS csrc/bindings_cpu.cpp csrc/cpu/dispatch.cpp
                    csrc/cpu/ctc_forward.cpp csrc/cpu/ctc_labels.cpp csrc/cpu/ctc_reduce.cpp)
target_compile_options(_cpu PRIVATE -Wall -Wextra)

# One build of the vector kernels, in namespace fastctc::cpu::<name>. Further arguments are flags.
function(add_instruction_set name lanes)
  add_library(${name} OBJECT csrc/cpu/rows.cpp csrc/cpu/ctc_lattice.cpp csrc/cpu/isa.cpp)
  target_compile_definitions(${name} PRIVATE FASTCTC_ISA=${name} FASTCTC_LANES=${lanes})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=fast
                                         -fno-math-errno ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

add_instruction_set(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 8 ${avx2_flags})
  add_instruction_set(avx512 16 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  # The 16-lane source in AVX2 instructions, so that machines without AVX-512 can test it.
  add_instruction_set(avx2x16 16 ${avx2_flags})
  target_compile_definitions(_cpu PRIVATE FASTCTC_X86)
endif()
