// Compiled once per instruction set, with ATTNPIN_ISA as the namespace. Keep standard containers
// out of these files: the linker would share their code between instruction sets.
#include "attention/backward.h"
#include "attention/forward.h"
#include "operators/activations.h"
#include "operators/elementwise.h"
#include "operators/experts.h"
#include "operators/machine.h"
#include "operators/matmul.h"
#include "operators/norms.h"
#include "operators/rotary.h"
#include "operators/rows.h"
#include "operators/sums.h"
#include "recurrent/convolution.h"
#include "recurrent/scan_backward.h"

namespace attnpin::ATTNPIN_ISA {

extern const Kernels kernels;
const Kernels kernels = {attention,      attention_backward, matmul,       row_sum,
                         norm,           norm_backward,      gated,        rotate,
                         route,          route_backward,     sort_choices, combine_choices,
                         spread_choices, activation,         logprobs,     logprobs_backward,
                         scan,           scan_backward,      convolution,  convolution_backward,
                         elementwise,    add_products,       add_rows,     spin_fma,
                         read_memory,    pairs_are_exact};

}  // namespace attnpin::ATTNPIN_ISA
