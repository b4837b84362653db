//! What crosses between processes, and when.

use epochflow::prelude::*;
use epochflow::{Trainer, WireFormat};

use crate::gradients::{features, network};
use crate::support::*;

/// Of three layers, whose weights make several pieces.
const FLOATS: u64 = 13 * 500 + 501 * 700 + 701;

fn wide(recipe: impl Into<Recipe>) -> Trainer {
    let model = |vars: &Vars| {
        let layers = [(0, 12, 500), (1, 500, 700), (2, 700, 1)]
            .map(|(at, from, to)| Dense::new(vars / at, from, to).unwrap());
        Ok(move |batch: &MicroBatch| {
            let (input, target) = features(batch)?;
            Loss::mse(&layers.iter().try_fold(input, |units, layer| layer.forward(&units.tanh()))?, &target)
        })
    };
    counting(240).batch(24).train(model, recipe)
}

/// Of gradients and weights that each process sent in a step, as multiples of the model's size.
fn sent(processes: usize, workers: usize, trainer: impl Fn() -> Trainer) -> Vec<f64> {
    let epoch = run_over_tcp(processes, workers, |_| trainer()).remove(0).unwrap().epochs.remove(0);
    assert!(
        epoch
            .workers
            .iter()
            .all(|usage| usage.bytes_sent > usage.gradient_bytes_sent && usage.messages_sent > 0)
    );
    let bytes = epoch
        .workers
        .chunks(workers)
        .map(|own| own.iter().map(|usage| usage.gradient_bytes_sent).sum::<u64>());
    bytes.map(|bytes| bytes as f64 / (epoch.steps * 4 * FLOATS) as f64).collect()
}

#[test]
fn a_process_sends_what_a_ring_would_however_many_workers_it_has() {
    for (processes, workers) in [(2, 1), (3, 1), (2, 4), (4, 2)] {
        let ring = 2.0 * (processes - 1) as f64 / processes as f64;
        let found = sent(processes, workers, || wide(Sgd::new(0.01)));
        // The last step's messages may still be leaving when the count is taken.
        assert!(
            found.iter().all(|sent| (0.9..1.001).contains(&(sent / ring))),
            "{processes} × {workers}: {found:?}"
        );
    }
    let halved = sent(2, 2, || wide(Sgd::new(0.01)).wire_format(WireFormat::Bf16));
    assert!(halved.iter().all(|sent| (0.45..0.501).contains(sent)), "{halved:?}");
    let frozen = sent(2, 1, || wide(Recipe::new(Sgd::new(0.01)).freeze("1.*").freeze("0.*")));
    assert!(frozen.iter().all(|&sent| sent < 0.2), "{frozen:?}");
}

#[test]
fn pieces_and_subtrees_of_any_shape_give_the_same_bytes() {
    let trainer =
        |_| wide(Recipe::new(Adam::new(0.01)).clip_norm(0.1)).micro_batches(11).threads_per_worker(2);
    let expected = bytes(&run(trainer(0), 1).unwrap().weights);
    for (processes, workers) in [(2, 3), (3, 2), (2, 7), (7, 1)] {
        assert!(
            run_over_tcp(processes, workers, trainer)
                .into_iter()
                .all(|report| bytes(&report.unwrap().weights) == expected)
        );
    }
}

#[test]
fn a_worker_without_rows_keeps_up_with_the_global_sums() {
    let trainer = |_| counting(9).batch(3).train(|vars| network(vars, true), Sgd::new(0.1)).micro_batches(2);
    let expected = bytes(&run(trainer(0), 1).unwrap().weights);
    assert!(
        run_over_tcp(3, 2, trainer).into_iter().all(|report| bytes(&report.unwrap().weights) == expected)
    );
}
