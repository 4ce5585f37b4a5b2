// Which addresses of this process are mapped from files.
#include <stdio.h>

#include <vector>

class Files {
 public:
  bool hold(u64 address) {
    if (ranges_.empty()) read_ranges();
    if (last_.holds(address)) return true;
    for (const Range& range : ranges_)
      if (range.holds(address)) return last_ = range, true;
    return false;
  }

  // Call this whenever the mappings may have changed.
  void forget() { ranges_.clear(), last_ = {}; }

 private:
  struct Range {
    u64 begin, end;
    bool holds(u64 address) const { return begin <= address && address < end; }
  };

  void read_ranges() {
    FILE* maps = fopen("/proc/self/maps", "r");
    if (!maps) return;
    Range range;
    for (u64 inode;
         fscanf(maps, "%llx-%llx %*s %*s %*s %llu%*[^\n]", &range.begin, &range.end, &inode) == 3;)
      if (inode) ranges_.push_back(range);
    fclose(maps);
  }

  std::vector<Range> ranges_;
  Range last_ = {};
};
