//! Tests that cover every optimizer.

use tch::Tensor;

use super::adagrad::Adagrad;
use super::adam::Adam;
use super::ftrl::Ftrl;
use super::optimizer::{Optimizer, TensorUpdate, Update};
use super::rmsprop::RmsProp;
use super::sgd::Sgd;

/// Wraps an optimizer so that it uses the default `update_tensors`.
#[derive(Debug)]
struct OnHost<'a>(&'a dyn Optimizer);

impl Optimizer for OnHost<'static> {
    fn learning_rate(&self) -> f64 {
        self.0.learning_rate()
    }

    fn update(&self, update: Update) {
        self.0.update(update);
    }
}

#[test]
fn each_optimizer_takes_the_same_steps_on_tensors_as_on_slices() {
    let all: [Box<dyn Optimizer>; 10] = [
        Box::new(Sgd::new(0.1).weight_decay(0.1)),
        Box::new(Sgd::new(0.1).momentum(0.9)),
        Box::new(Sgd::new(0.1).nesterov(0.9)),
        Box::new(Adam::new(0.1).weight_decay(0.1)),
        Box::new(Adam::keras(0.1).epsilon(0.1)),
        Box::new(Adam::adamw(0.1, 0.1)),
        Box::new(RmsProp::new(0.1).weight_decay(0.1)),
        Box::new(RmsProp::new(0.1).momentum(0.9)),
        Box::new(Adagrad::new(0.1).epsilon(0.1)),
        Box::new(Ftrl::new(0.1).l1(0.5).l2(0.2)),
    ];
    let wave =
        |count: u64| (Tensor::arange(60, tch::kind::FLOAT_CPU) * (count as f64 + 0.3)).sin().view([20, 3]);
    for optimizer in all.map(|one| &*Box::leak(one)) {
        let [found, expected] = [optimizer, &OnHost(optimizer)].map(|form| {
            let mut weights = wave(0);
            let mut state: Vec<_> =
                optimizer.state().iter().map(|(_, value)| weights.full_like(f64::from(*value))).collect();
            for (count, learning_rate) in (1..).zip([0.0, 0.1, 0.2, 0.1]) {
                let update = TensorUpdate {
                    weights: &mut weights,
                    gradient: &wave(count),
                    state: &mut state,
                    count,
                    learning_rate,
                };
                form.update_tensors(update).unwrap();
            }
            Tensor::stack(&state.into_iter().chain([weights]).collect::<Vec<_>>(), 0)
        });
        assert!(
            found.allclose(&expected, 1e-5, 1e-5, false) && !found.get(-1).equal(&wave(0)),
            "{optimizer:?}"
        );
    }
}
