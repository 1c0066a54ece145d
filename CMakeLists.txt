cmake_minimum_required(VERSION 3.22)
project(fastctc LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)

# One module to a build tree, so that a CUDA compiler that fails cannot stop the other.
set(MODULE _cpu CACHE STRING "_cpu or _cuda")
if(MODULE STREQUAL "_cuda")
  enable_language(CUDA)
  add_subdirectory(csrc/cuda)
else()
  add_subdirectory(csrc/cpu)
endif()
