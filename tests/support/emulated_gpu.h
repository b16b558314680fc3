// What a kernel built for the CPU may ask of the emulator's scheduler, which is in emulated_gpu.cpp.

#pragma GCC visibility push(default)
extern "C" {

struct Dim { unsigned x, y, z; };
extern Dim threadIdx, blockIdx, blockDim, gridDim;

// Waits for the whole block, which must wait on the same line. Gives the number of threads whose `vote` is set.
int emulated_barrier(int vote, int line);

// Waits for the lanes in `mask`, and gives what each of the 32 brought, side by side. It stays until this thread's
// next exchange. The place of a lane that took no part is poisoned.
const void* emulated_exchange(unsigned mask, const void* mine, unsigned bytes, int line);

// The lanes that took part in this thread's last exchange.
unsigned emulated_partners();

// Whether an address is that of the emulator's own state, such as `threadIdx` or what lanes exchange.
bool emulated_owns(const void* address);

// Counts a load that the source does not spell. It is in memory_counters.cpp, and so only for a kernel that is counted.
void emulated_load(const void* start, unsigned bytes, const void* site);

// Asynchronous copies of this thread. Each is written only once a wait covers its group.
void emulated_start_copy(void* to, const void* value, unsigned bytes);
void emulated_commit_copies();
void emulated_await_copies(unsigned later_groups);

// Ends the launch, which raises a KernelFault in Python.
[[noreturn]] void emulated_fault(const char* format, ...);

}
#pragma GCC visibility pop
