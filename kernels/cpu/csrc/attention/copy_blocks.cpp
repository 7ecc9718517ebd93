// Copies (source, target) pairs of KV blocks in every layer.
#include "../core/operation.h"

struct CopyBlocks {
  char* cache;
  Int layers, layer_bytes, block_bytes;
  const int32_t (*pairs)[2];
  Int count;

  void run(Pool& pool) const {
    pool.run(layers * count, [&](Int task) {
      RowsOf<char> blocks{cache + task / count * layer_bytes, block_bytes};
      auto [source, target] = pairs[task % count];
      memcpy(blocks[target], blocks[source], block_bytes);
    });
  }
};

OPERATION(copy_blocks, CopyBlocks);
