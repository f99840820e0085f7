// Compiled once for each instruction set, with RUNNER_BUILD as its name.
#include "attention.h"
#include "linear.h"
#include "logits.h"
#include "lstm.h"
#include "pack.h"
#include "rows.h"
#include "wkv.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace runner {

extern const Kernels RUNNER_BUILD = {
    .name = NAME_OF(RUNNER_BUILD),
    .fits = fits,
    .pack = pack,
    .quantize = quantize,
    .pack_quantized = pack_quantized,
    .arrange_by_input = arrange_by_input,
    .linears = linears,
    .feed_forward = feed_forward,
    .layer_norm = layer_norm,
    .unfold = unfold,
    .token_shift = token_shift,
    .keys_values = keys_values,
    .attention = attention,
    .cached_attention = cached_attention,
    .wkv4 = wkv4,
    .wkv6 = wkv6,
    .wkv7 = wkv7,
    .lstm = lstm,
    .timestamp_rules = timestamp_rules,
    .likeliest = likeliest,
};

}  // namespace runner
