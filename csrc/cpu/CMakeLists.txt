# On Linux the module shares torch's libgomp and so its thread pool. On macOS a second OpenMP
# runtime beside torch's aborts the process, so the kernels run on one thread there.
if(NOT APPLE)
  find_package(OpenMP)
endif()

# NO_EXTRAS turns link-time optimisation off: it could move code between instruction sets.
pybind11_add_module(_cpu NO_EXTRAS ../bindings/cpu_module.cpp dispatch.cpp common/huge_pages.cpp
                    ctc/forward.cpp ctc/head.cpp ctc/labels.cpp ctc/reduce.cpp tokens/total.cpp)
target_compile_options(_cpu PRIVATE -Wall -Wextra)
find_package(Threads REQUIRED)
target_link_libraries(_cpu PRIVATE Threads::Threads)
set(WHY_NO_CUDA "" CACHE STRING "Why the CUDA module is missing, for `fastctc check`")
target_compile_definitions(_cpu PRIVATE "FASTCTC_WHY_NO_CUDA=\"${WHY_NO_CUDA}\"")

# One build of the vector kernels, in namespace fastctc::cpu::<name>. Further arguments are flags.
function(add_instruction_set name lanes)
  add_library(${name} OBJECT instruction_set.cpp
              align/viterbi.cpp
              common/rescale.cpp common/rows.cpp
              conv/arithmetic.cpp conv/launchers.cpp conv/narrow.cpp conv/norm.cpp
              conv/short.cpp conv/subsample.cpp conv/tiles.cpp
              ctc/chunk.cpp ctc/lattice.cpp ctc/sample_per_lane.cpp
              tokens/cross_entropy.cpp tokens/divergence.cpp tokens/divergence_per_lane.cpp
              transducer/cells.cpp transducer/first_pass.cpp transducer/joiner.cpp
              transducer/lattice.cpp)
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
  target_compile_definitions(_cpu PRIVATE FASTCTC_X86)
  option(TEST_BUILDS "The 16-lane source in AVX2 too, to test it without AVX-512" OFF)
  if(TEST_BUILDS)
    add_instruction_set(avx2x16 16 ${avx2_flags})
    target_compile_definitions(_cpu PRIVATE FASTCTC_TEST_BUILDS)
  endif()
endif()
