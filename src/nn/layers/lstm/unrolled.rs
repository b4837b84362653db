//! What [`cell`](super::cell) computes, as tensor operations for a GPU.

use tch::Tensor;

use crate::Result;

/// Maps `[steps, inputs, columns]` to `[steps, hidden, columns]`. `neighbours` is the transposed adjacency.
pub(super) fn forward(
    input: &Tensor,
    weight: &Tensor,
    neighbours: Option<&Tensor>,
    mask: Option<Tensor>,
) -> Result<Tensor> {
    let (_, inputs, columns) = input.size3()?;
    let hidden = weight.size()[1] - inputs - 1;
    let parts = weight.f_split_with_sizes([inputs, hidden, 1], 1)?;
    let given = parts[0].f_matmul(input)?.f_add(&parts[2])?;
    let recurrent = parts[1].f_contiguous()?;
    let mut state = Tensor::f_zeros([hidden, columns], (input.kind(), input.device()))?;
    let mut outputs = vec![state.shallow_clone()];
    for (at, given) in given.f_unbind(0)?.into_iter().enumerate() {
        let gates = given.f_addmm(&recurrent, &outputs[at])?.f_split(hidden, 0)?;
        if let Some(neighbours) = neighbours {
            let messages = gates[4].f_tanh()?.f_view([-1, neighbours.size()[0]])?.f_mm(neighbours)?;
            state = state.f_add(&messages.f_view([hidden, columns])?)?;
        }
        let candidate = match &mask {
            Some(mask) => gates[2].f_tanh()?.f_mul(&mask.f_select(0, at as i64)?)?,
            None => gates[2].f_tanh()?,
        };
        state = gates[1].f_sigmoid()?.f_mul(&state)?.f_addcmul(&gates[0].f_sigmoid()?, &candidate)?;
        outputs.push(gates[3].f_sigmoid()?.f_mul(&state.f_tanh()?)?);
    }
    Ok(Tensor::f_stack(&outputs[1..], 0)?)
}
