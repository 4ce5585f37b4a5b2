// What the stand-in driver and a translated module know of each other.

// PTX's types.
using pred = bool;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using b8 = u8;
using b16 = u16;
using b32 = u32;
using b64 = u64;
using f32 = float;
using f64 = double;

// Numbered as CUDA's errors are.
enum class Fault { none = 0, address = 700, assertion = 710, misaligned = 716, trap = 719 };

// A `site` names an instruction.
struct Access { const char* site; u32 bytes; bool is_shared, is_store; };

struct Thread {
  u32 tid[3], ntid[3], ctaid[3], nctaid[3], lane;
  u8* shared;
  u32 shared_bytes;
  void (*wait_for_block)(Thread&, const char* site);
  // Waits for the lanes in `members`, and gives the `value` that lane `source` passed.
  u32 (*exchange)(Thread&, const char* site, u32 members, u32 value, u32 source);
  // Ends the launch unless the address is excused.
  void (*misaligned)(Thread&, const char* site, u64 address);
  // Ends the launch, and does not return.
  void (*fail)(Thread&, Fault, const char* site, const char* problem);

  // Only a counted module uses the rest. `request` names the one that the next access is part of.
  u64 request;
  void (*note)(Thread&, Access, u64 address);
  // Running totals of the bytes that it loads from global memory, and their greatest difference.
  u64 asked, arrived, most_in_flight;
};

// Waits until `due` bytes have arrived. They come in the order in which they were asked for.
__attribute__((noinline)) inline void await(Thread& thread, u64 due) {
  if (due <= thread.arrived) return;
  const u64 in_flight = thread.asked - thread.arrived;
  if (in_flight > thread.most_in_flight) thread.most_in_flight = in_flight;
  thread.arrived = due;
}

// A module exports one of these as `kernel_<name>`.
struct Kernel {
  void (*run)(Thread&, u64 parameters);
  u32 parameter_bytes, max_threads;
  // Dynamic shared memory starts after the variables of the whole module.
  u32 static_shared_bytes, dynamic_start;
  bool is_counted;
  // Set by the function's attribute.
  int max_dynamic_bytes = -1;
};
