"""Copies from global to shared memory that pass through no register, and that a thread waits for later.

They need sm_80. A thread gathers its copies into groups, and can wait for all but its latest groups. Another thread
sees them only after a barrier that follows that wait.
"""

from zyxc.compiler.backends.cuda.emit.writer import Writer

COPIED_BYTES = (4, 8, 16)

# Only 16 bytes may bypass the first level of cache. With a source of no bytes, nothing is read and zeros are written.
_HELPERS = {
    "start_copy": """
#ifndef ZYXC_EMULATED
template <class P> __device__ inline void start_copy(P* to, const P* from, bool is_inside) {
  const unsigned place = (unsigned)__cvta_generic_to_shared(to), read = is_inside ? sizeof(P) : 0;
  const unsigned long long source = __cvta_generic_to_global(from);
  if constexpr (sizeof(P) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(place), "l"(source), "r"(read) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(place), "l"(source), "n"((int)sizeof(P)), "r"(read) : "memory");
}
#endif
""",
    "commit_copies": """
#ifndef ZYXC_EMULATED
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
#endif
""",
    "await_copies": """
#ifndef ZYXC_EMULATED
template <int later> __device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(later) : "memory");
}
#endif
""",
    "copy_pack": """
template <class T, int N>
__device__ inline void copy_pack(Pack<T, N>& to, const T* array, const T* from, bool is_inside, bool aligned) {
  if (aligned) start_copy(&to, (const Pack<T, N>*)(is_inside ? from : array), is_inside);
  else to = is_inside ? load_pack<N>(from, false) : Pack<T, N>();
}
""",
}


def copy_pack(w: Writer, target: str, array: str, index: str, is_inside: str, is_aligned: str) -> str:
    """A statement that fills a pack from an array, or else with zeros. For elements that are not aligned, it waits."""
    w.helpers.update(_HELPERS)
    return f"copy_pack({target}, {array}, {array} + {index}, {is_inside}, {is_aligned});"


def commit_copies(w: Writer) -> None:
    w.helpers.update(_HELPERS)
    w.line("commit_copies();")


def await_copies(w: Writer, later_groups: int = 0) -> None:
    w.helpers.update(_HELPERS)
    w.line(f"await_copies<{later_groups}>();")
