// Paged attention and encoder attention. They differ only in their sequences and pages.
#include "page.h"

const char *check_bounds(aot_tensor bounds, int64_t rows) {
  const int32_t *starts = bounds.data;
  if (bounds.rows < 1 || starts[0] != 0 || starts[bounds.rows - 1] != rows)
    return "the sequences' bounds do not cover the rows";
  for (int64_t i = 1; i < bounds.rows; i++)
    if (starts[i] <= starts[i - 1]) return "the sequences' bounds do not increase";
  return NULL;
}

const char *check_queries(aot_tensor query_starts, aot_tensor context_lengths, int64_t rows) {
  const int32_t *starts = query_starts.data, *lengths = context_lengths.data;
  if (query_starts.rows != context_lengths.rows + 1)
    return "query_starts and context_lengths disagree on the number of requests";
  const char *fault = check_bounds(query_starts, rows);
  if (fault) return fault;
  for (int64_t i = 0; i < context_lengths.rows; i++)
    if (lengths[i] < starts[i + 1] - starts[i]) return "a context is shorter than its query";
  return NULL;
}

const char *check_paging(Paging paging, int64_t rows) {
  const int32_t *lengths = paging.context_lengths.data;
  if (paging.block_table.rows != paging.context_lengths.rows)
    return "context_lengths and block_table disagree on the number of requests";
  const char *fault = check_queries(paging.query_starts, paging.context_lengths, rows);
  if (fault) return fault;
  for (int64_t i = 0; i < paging.block_table.rows; i++) {
    int64_t blocks = ceil_div(lengths[i], BLOCK);
    if (blocks > paging.block_table.columns) return "a context is longer than its block table";
    const int32_t *table =
        (const int32_t *)paging.block_table.data + i * paging.block_table.columns;
    for (int64_t b = 0; b < blocks; b++)
      if (table[b] < 0 || table[b] >= paging.cache.rows) return "a block number is out of range";
  }
  return NULL;
}

// Comes after check_paging. The kernels take a batch's last query for the one that sees furthest.
const char *check_lookahead(aot_tensor lookahead, aot_tensor query_starts) {
  const int32_t *ahead = lookahead.data, *starts = query_starts.data;
  int64_t last_seen = 0;
  for (int64_t i = 1; i < query_starts.rows; i++)
    for (int64_t row = starts[i - 1]; row < starts[i]; row++) {
      if (ahead[row] < 0 || ahead[row] >= starts[i] - row) return "lookahead is out of range";
      if (row + ahead[row] < last_seen) return "lookahead ends before an earlier row's";
      last_seen = row + ahead[row];
    }
  return NULL;
}

static Sequence request_at(const PagedAttention *op, size_t index) {
  const Paging *paging = &op->paging;
  const int32_t *starts = paging->query_starts.data, *lengths = paging->context_lengths.data;
  const int32_t *table = paging->block_table.data;
  size_t rows = starts[index + 1] - starts[index];
  Pages pages = {(uint8_t *)paging->cache.data + op->block_offset, paging->cache.columns,
                 page_bytes(&op->attention), table + index * paging->block_table.columns};
  const int32_t *lookahead = op->lookahead ? op->lookahead + starts[index] : NULL;
  size_t past = lengths[index] - rows;
  return (Sequence){starts[index], rows, past, pages, true, op->window, op->chunk, lookahead};
}

void paged_attention(Pool *pool, const PagedAttention *op) {
  const size_t requests = op->paging.context_lengths.rows;
  for (size_t next = 0; next < requests;) {
    Sequence sequences[MAX_SEQUENCES];
    size_t count = 0;
    while (next < requests && count < MAX_SEQUENCES) sequences[count++] = request_at(op, next++);
    attention(pool, &op->attention, sequences, count);
  }
}

// Each segment starts on a new page, so that its result does not depend on those before it. One
// call takes as many segments as fit in the scratch.
void mm_encoder_attention(Pool *pool, const EncoderAttention *op) {
  const int32_t *starts = op->bounds.data;
  const size_t segments = op->bounds.rows - 1, page = page_bytes(&op->attention);
  for (size_t next = 0; next < segments;) {
    Sequence sequences[MAX_SEQUENCES];
    size_t count = 0, used = 0;
    for (; next < segments && count < MAX_SEQUENCES; next++) {
      size_t rows = starts[next + 1] - starts[next], blocks = ceil_div(rows, BLOCK);
      if (suits_tower_attention(op, rows) ||
          used + blocks > 2 * ceil_div(op->attention.rows, BLOCK))
        break;
      Pages pages = {op->scratch + used * op->attention.kv_heads * page, page, blocks * page, NULL};
      sequences[count++] = (Sequence){starts[next], rows, 0, pages, false, op->window, 0, NULL};
      used += blocks;
    }
    if (count) {
      attention(pool, &op->attention, sequences, count);
    } else {
      tower_attention(pool, op, starts[next], starts[next + 1] - starts[next]);
      next++;
    }
  }
}
