// Fibers for x86-64. ucontext would do, but it makes a system call on every switch.
#pragma once

#include <sanitizer/asan_interface.h>

#include <cstdint>

// Saves the registers that a call must preserve on this stack, and takes those on the other.
extern "C" void cuda_host_switch(void** leave, void* enter);
asm(R"(
  .pushsection .text
  .hidden cuda_host_switch
cuda_host_switch:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
  .popsection
)");

class Fiber {
 public:
  // `entry` must not return.
  void reset(void (*entry)()) {
    if (top_) ASAN_UNPOISON_MEMORY_REGION(top_, (char*)(stack_ + kWords) - (char*)top_);
    stack_[kWords - 1] = 0;  // the return address of `entry`
    stack_[kWords - 2] = reinterpret_cast<uintptr_t>(entry);
    top_ = stack_ + kWords - 8;
  }
  void resume() { cuda_host_switch(&caller_, top_); }
  void yield() { cuda_host_switch(&top_, caller_); }

 private:
  static constexpr int kWords = 8192 + 24;  // an odd size spreads the stacks over the cache
  alignas(16) uintptr_t stack_[kWords];
  void *top_, *caller_;
};
