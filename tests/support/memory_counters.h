// Follows cuda_shim.h in a kernel whose accesses are counted. It tells memory_counters.cpp of each step of each loop.

#pragma GCC visibility push(default)
extern "C" {
void emulated_enter();
void emulated_step();
void emulated_leave();
}
#pragma GCC visibility pop

struct EmulatedLoop {
  UNCOUNTED EmulatedLoop() { emulated_enter(); }
  UNCOUNTED ~EmulatedLoop() { emulated_leave(); }
};

// Each `if` has its `else`, so that one after the loop still belongs where it did.
#define STEPS_OF(head) if (EmulatedLoop emulated_loop; false) {} else head if (emulated_step(), false) {} else
#define for(...) STEPS_OF(for (__VA_ARGS__))
#define while(...) STEPS_OF(while (__VA_ARGS__))
