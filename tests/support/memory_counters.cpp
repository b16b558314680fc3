// Gathers the accesses of a warp's lanes into requests, and counts their sectors and their bank conflicts.
//
// g++'s -fsanitize=thread makes a kernel call these functions at each access and each call. Lanes share a request if
// they make the same access of the source, through the same calls and in the same steps of the loops around it.

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "emulated_gpu.h"

// counting_gpu.py has the same fields.
struct Counters {
  long requests;
  long sectors[2], ideal_sectors[2];  // Of loads, then of stores.
  long wavefronts, ideal_wavefronts, worst_conflict;
};

namespace {

using Word = unsigned long;
struct Span { Word start, bytes; };

constexpr Word LANES = 32, MOST_THREADS = 1024, DEEPEST = 64;
constexpr Word SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4, WIDEST_ACCESS = 16;

// Where a thread is: a hash for each call and each loop that it is in.
struct Path {
  Word hashes[DEEPEST], depth;
  Word stack_top;
  Word next_request;  // Only a guess, which saves most look-ups.
};

struct Request {
  Word key, bytes;
  bool is_store, is_shared;
  Word addresses[LANES];  // 0 for a lane that takes no part.
};

Counters counters;
std::vector<Span> shared;
Path paths[MOST_THREADS];
// A warp runs alone from one barrier to the next, so only one has requests that more lanes may join.
Word open_warp;
std::vector<Request> requests;
std::unordered_map<Word, Word> numbers;

Word mix(Word hash, Word value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15ul + 1;
  return hash ^ hash >> 29;
}

// The distinct pieces of `unit` bytes that some lanes touch.
const std::vector<Word>& pieces(const Request& request, Word first_lane, Word lanes, Word unit) {
  static std::vector<Word> found;
  found.clear();
  for (Word lane = first_lane; lane < first_lane + lanes; ++lane)
    if (Word address = request.addresses[lane])
      for (Word piece = address / unit; piece * unit < address + request.bytes; ++piece) found.push_back(piece);
  std::sort(found.begin(), found.end());
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

void count_sectors(const Request& request) {
  Word distinct_bytes = pieces(request, 0, LANES, request.bytes).size() * request.bytes;
  counters.ideal_sectors[request.is_store] += (distinct_bytes + SECTOR_BYTES - 1) / SECTOR_BYTES;
  counters.sectors[request.is_store] += pieces(request, 0, LANES, SECTOR_BYTES).size();
}

// Accesses of 8 bytes are served to half a warp at a time, and those of 16 to a quarter. Lanes may share a word.
void count_conflicts(const Request& request) {
  Word lanes = LANES * BANK_BYTES / std::max(request.bytes, BANK_BYTES);
  for (Word first = 0; first < LANES; first += lanes) {
    long words[BANKS] = {}, ways = 0;
    for (Word word : pieces(request, first, lanes, BANK_BYTES)) ways = std::max(ways, ++words[word % BANKS]);
    counters.wavefronts += ways;
    counters.ideal_wavefronts += ways > 0;
    counters.worst_conflict = std::max(counters.worst_conflict, ways);
  }
}

void close_requests() {
  for (const Request& request : requests) {
    request.is_shared ? count_conflicts(request) : count_sectors(request);
    numbers.erase(request.key);
  }
  counters.requests += requests.size();
  requests.clear();
}

Request& request_for(Path& path, Word key, Word address, Word bytes, bool is_store) {
  Word number = path.next_request;
  if (number >= requests.size() || requests[number].key != key)
    number = numbers.try_emplace(key, requests.size()).first->second;
  if (number == requests.size()) {
    auto holds = [&](Span span) { return address - span.start < span.bytes; };
    requests.push_back({key, bytes, is_store, std::any_of(shared.begin(), shared.end(), holds), {}});
  }
  path.next_request = number + 1;
  return requests[number];
}

void touch(const void* start, Word bytes, bool is_store, const void* site) {
  Path& path = paths[threadIdx.x];
  Word address = (Word)start;
  bool is_local = (Word)__builtin_frame_address(0) <= address && address < path.stack_top;
  if (is_local || emulated_owns(start)) return;
  if (Word warp = threadIdx.x / LANES; warp != open_warp) close_requests(), open_warp = warp;
  // A larger object moves in the widest pieces that divide it.
  Word width = std::min(bytes & -bytes, WIDEST_ACCESS), key = mix(path.hashes[path.depth], (Word)site);
  for (Word offset = 0; offset < bytes; offset += width)
    request_for(path, key + offset, address, width, is_store).addresses[threadIdx.x % LANES] = address + offset;
}

void enter(const void* site) {
  Path& path = paths[threadIdx.x];
  if (path.depth + 1 == DEEPEST) emulated_fault("calls and loops are nested too deeply to be counted");
  path.hashes[path.depth + 1] = mix(path.hashes[path.depth], (Word)site);
  ++path.depth;
}

}  // namespace

#define CALLER __builtin_return_address(0)

extern "C" {

void emulated_start_counting(const Span* spans, long count) {
  shared.assign(spans, spans + count);
  counters = {};
  requests.clear(), numbers.clear();
  for (Path& path : paths) path.depth = 0;
}

// After each block. The totals since counting started.
const Counters* emulated_counters() {
  close_requests();
  return &counters;
}

void emulated_enter() { enter(CALLER); }
void emulated_leave() { --paths[threadIdx.x].depth; }
void emulated_step() {
  Path& path = paths[threadIdx.x];
  path.hashes[path.depth] = mix(path.hashes[path.depth], 0);
}
void emulated_load(const void* start, unsigned bytes, const void* site) { touch(start, bytes, false, site); }

void __tsan_init() {}
void __tsan_func_entry(const void* site) {
  if (Path& path = paths[threadIdx.x]; !path.depth) path.stack_top = (Word)__builtin_frame_address(1);  // The kernel's.
  enter(site);
}
void __tsan_func_exit() { emulated_leave(); }
void __tsan_read_range(const void* start, Word bytes) { touch(start, bytes, false, CALLER); }
void __tsan_write_range(const void* start, Word bytes) { touch(start, bytes, true, CALLER); }
#define ACCESSES(bytes) \
  void __tsan_read##bytes(const void* start) { touch(start, bytes, false, CALLER); } \
  void __tsan_write##bytes(const void* start) { touch(start, bytes, true, CALLER); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)

}
