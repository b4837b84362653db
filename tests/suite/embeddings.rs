//! Sparse tables against libtorch's dense ones, and on every kind of cluster.

use epochflow::Trainer;
use epochflow::nn::Bags;
use epochflow::prelude::*;
use epochflow::tch::{Device, Kind};

use crate::processes::Scratch;
use crate::support::*;

/// From none to three ids, with repeats. The rows from 30 on are never used.
fn list(value: i64) -> Vec<i64> {
    (0..value % 4).map(|at| (value * value + at / 2 * 7) % 30).collect()
}

fn loss(summed: Tensor, averaged: Tensor, single: Tensor, gain: &Tensor) -> Tensor {
    ((summed + averaged * gain).sin() * single).sum_dim_intlist(1, false, None).square()
}

/// One table is looked up twice, and the other has fewer rows than there are workers.
pub fn trainer(recipe: impl Into<Recipe>) -> Trainer {
    let model = |vars: &Vars| {
        let large = Embedding::new(vars / "large", 37, 5, Init::Normal(1.0))?;
        let small = Embedding::new(vars / "small", 2, 1, Init::Normal(1.0))?;
        let gain = vars.parameter("gain", &[5], Init::Normal(1.0));
        Ok(move |batch: &MicroBatch| {
            let bags: Bags = values(batch).iter().map(|&value| list(value)).collect();
            let single = small.forward(&batch.tensor("value")?.remainder(2), batch)?;
            Loss::per_row(&loss(large.sum(&bags, batch)?, large.mean(&bags, batch)?, single, &gain))
        })
    };
    counting(50).batch(16).train(model, recipe).epochs(2)
}

#[test]
fn gradients_and_their_norm_are_those_of_a_dense_table() {
    let start = run(trainer(Sgd::new(0.1)).max_steps(0), 1).unwrap().weights.tensors().unwrap();
    assert!((start["large.weight"].std(false).double_value(&[]) - 1.0).abs() < 0.2);
    let start =
        ["large.weight", "small.weight", "gain"].map(|name| (name, start[name].set_requires_grad(true)));
    let counts = Tensor::zeros([50, 37], (Kind::Float, Device::Cpu));
    (0..50).for_each(|row| {
        list(row).into_iter().for_each(|id| drop(counts.get(row).get(id).g_add_scalar_(1.0)))
    });
    let summed = counts.mm(&start[0].1);
    let lengths = counts.sum_dim_intlist(1, true, None).clamp_min(1.0);
    let single = start[1].1.index_select(0, &Tensor::arange(50, (Kind::Int64, Device::Cpu)).remainder(2));
    loss(summed.shallow_clone(), summed / lengths, single, &start[2].1).mean(None).backward();
    let norm = start
        .iter()
        .map(|(_, tensor)| tensor.grad().square().sum(None).double_value(&[]))
        .sum::<f64>()
        .sqrt();

    for workers in [1, 3] {
        let mut flags = Flags::from(Cluster::workers(workers));
        flags.batch_size = Some(50);
        flags.max_steps = Some(1);
        let report =
            in_time(move || trainer(Recipe::new(Sgd::new(0.5)).clip_norm(norm / 2.0)).quiet().run(flags));
        let found = report.unwrap().weights.tensors().unwrap();
        start.iter().for_each(|(name, tensor)| {
            assert_close(&found[*name], &(tensor - tensor.grad() / 4.0), 1e-5, name)
        });
    }
}

#[test]
fn tables_have_the_same_bytes_on_any_cluster_and_after_a_resume_at_any_step() {
    let fixed = || trainer(Recipe::new(Adam::adamw(0.05, 0.1)).clip_norm(0.5)).micro_batches(5);
    let first = run(fixed().max_steps(0), 2).unwrap().weights;
    let alone = run(fixed(), 1).unwrap().weights;
    let unused =
        |weights: &epochflow::nn::Weights| weights.tensors().unwrap()["large.weight"].narrow(0, 30, 7);
    assert!(unused(&first).equal(&unused(&alone)) && bytes(&first) != bytes(&alone));
    let expected = bytes(&alone);
    for workers in [2, 3, 7] {
        assert!(bytes(&run(fixed(), workers).unwrap().weights) == expected, "-w {workers}");
    }
    for (processes, workers) in [(2, 1), (3, 2)] {
        assert!(
            run_over_tcp(processes, workers, |_| fixed())
                .into_iter()
                .all(|one| bytes(&one.unwrap().weights) == expected)
        );
    }
    let scratch = Scratch::new();
    let resumed = |steps| {
        run(fixed().out(scratch.path("run")).resume().max_steps(steps), 1 + steps as usize % 3).unwrap()
    };
    assert!(bytes(&(1..=8).map(resumed).collect::<Vec<_>>()[7].weights) == expected);
}

#[test]
fn a_frozen_table_stays_and_a_wrong_id_names_its_row() {
    let start = run(trainer(Sgd::new(0.1)).max_steps(0), 1).unwrap().weights.tensors().unwrap();
    let end =
        run(trainer(Recipe::new(Sgd::new(0.1)).freeze("large.*")), 2).unwrap().weights.tensors().unwrap();
    assert!(
        start["large.weight"].equal(&end["large.weight"])
            && !start["small.weight"].equal(&end["small.weight"])
    );

    let files = counting_files(&[4, 6], 3);
    let model = |vars: &Vars| {
        let table = Embedding::new(vars / "table", 9, 2, Init::Normal(1.0))?;
        Ok(move |batch: &MicroBatch| Loss::per_row(&table.forward(&batch.tensor("value")?, batch)?))
    };
    let error = run(Pipeline::read(files.path()).train(model, Sgd::new(0.1)), 2).unwrap_err();
    assert_says(error, &["001.parquet", "row 5", "\"table.weight\" has no row 9", "0 to 8"]);
}
