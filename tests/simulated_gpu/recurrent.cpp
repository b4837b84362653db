// The fused cells that libtorch's LSTM and GRU call on CUDA, and that have no CPU kernel.
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "backend.h"

namespace simulated {
namespace {

using Maybe = const std::optional<Tensor>&;

Tensor plus(const Tensor& tensor, Maybe other) {
  return other && other->defined() ? tensor.add(*other) : tensor;
}
// Derivatives, from the functions' values.
Tensor sigmoid_slope(const Tensor& y) { return y.sub(y.square()); }
Tensor tanh_slope(const Tensor& y) { return y.square().neg().add(1); }

std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input, const Tensor& hidden,
                                             const Tensor& cx, Maybe input_bias,
                                             Maybe hidden_bias) {
  auto gates = plus(input, input_bias).add(plus(hidden, hidden_bias)).chunk(4, 1);
  Tensor i = gates[0].sigmoid(), f = gates[1].sigmoid(), g = gates[2].tanh(), o = gates[3].sigmoid();
  Tensor cy = f.mul(cx).addcmul(i, g);
  return {o.mul(cy.tanh()), cy, at::cat({i, f, g, o}, 1)};
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell_backward(Maybe grad_hy, Maybe grad_cy, const Tensor& cx,
                                                      const Tensor& cy, const Tensor& saved,
                                                      bool has_bias) {
  auto gates = saved.chunk(4, 1);
  const Tensor &i = gates[0], &f = gates[1], &g = gates[2], &o = gates[3];
  Tensor squashed = cy.tanh(), dh = plus(at::zeros_like(cy), grad_hy);
  Tensor dc = plus(dh.mul(o).mul(tanh_slope(squashed)), grad_cy);
  Tensor grad = at::cat({dc.mul(g).mul(sigmoid_slope(i)), dc.mul(cx).mul(sigmoid_slope(f)),
                         dc.mul(i).mul(tanh_slope(g)), dh.mul(squashed).mul(sigmoid_slope(o))},
                        1);
  return {grad, dc.mul(f), has_bias ? grad.sum(0) : Tensor()};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input, const Tensor& hidden, const Tensor& hx,
                                    Maybe input_bias, Maybe hidden_bias) {
  auto x = plus(input, input_bias).chunk(3, 1), h = plus(hidden, hidden_bias).chunk(3, 1);
  Tensor r = x[0].add(h[0]).sigmoid(), z = x[1].add(h[1]).sigmoid();
  Tensor n = x[2].addcmul(r, h[2]).tanh();
  return {n.addcmul(z, hx.sub(n)), at::cat({r, z, n, hx, h[2]}, 1)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& grad_hy,
                                                                     const Tensor& saved,
                                                                     bool has_bias) {
  auto parts = saved.chunk(5, 1);
  const Tensor &r = parts[0], &z = parts[1], &n = parts[2], &hx = parts[3], &hn = parts[4];
  Tensor grad_hx = grad_hy.mul(z), dn = grad_hy.sub(grad_hx).mul(tanh_slope(n));
  Tensor dr = dn.mul(hn).mul(sigmoid_slope(r)), dz = grad_hy.mul(hx.sub(n)).mul(sigmoid_slope(z));
  Tensor input = at::cat({dr, dz, dn}, 1), hidden = at::cat({dr, dz, dn.mul(r)}, 1);
  return {input, hidden, grad_hx, has_bias ? input.sum(0) : Tensor(),
          has_bias ? hidden.sum(0) : Tensor()};
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("_thnn_fused_lstm_cell", lstm_cell);
  library.impl("_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward);
  library.impl("_thnn_fused_gru_cell", gru_cell);
  library.impl("_thnn_fused_gru_cell_backward", gru_cell_backward);
}

}  // namespace
}  // namespace simulated
