//! A retrieval model. A join gives each click its item's features, and every other item of the whole batch is a negative.
//!
//! `cargo run --release --example two_towers -- -w 2`

use std::sync::Arc;

use epochflow::arrow::array::{ArrayRef, Float32Array, Int64Array, RecordBatch};
use epochflow::data::Join;
use epochflow::prelude::*;
use epochflow::tch::Kind;
use epochflow::{Rng, Trainer};

fn two_towers(vars: &Vars) -> Result<impl Model + use<>> {
    let user_tower = Dense::new(vars / "user", 4, 8)?;
    let item_tower = Dense::new(vars / "item", 4, 8)?;
    Ok(move |batch: &MicroBatch| {
        let users = user_tower.forward(&batch.floats("user_?", 4)?)?;
        // An item's gradient comes back from the users of all workers.
        let items = batch.all_gather(&item_tower.forward(&batch.floats("item_?", 4)?)?)?;
        let clicked =
            Tensor::arange(batch.len() as i64, (Kind::Int64, batch.device())) + batch.offset() as i64;
        Loss::cross_entropy(&users.matmul(&items.tr()), &clicked)
    })
}

/// Generates a row for each of `items`, with that item's four features plus some noise.
pub fn table(prefix: &str, items: Vec<u64>, noise: f64) -> Result<RecordBatch> {
    let mut columns = Vec::new();
    for feature in 0..4 {
        let mut rng = Rng::keyed(&[feature]);
        let value = |&item: &u64| (Rng::keyed(&[item, feature]).normal() + noise * rng.normal()) as f32;
        let values: Float32Array = items.iter().map(value).collect();
        columns.push((format!("{prefix}_{feature}"), Arc::new(values) as ArrayRef));
    }
    let ids: Int64Array = items.into_iter().map(|item| item as i64).collect();
    columns.push(("item".to_owned(), Arc::new(ids)));
    Ok(RecordBatch::try_from_iter(columns)?)
}

/// Generates 600 clicks, each by a user whose taste is near the item.
pub fn clicks() -> Result<RecordBatch> {
    table("user", (0..600).map(|click| Rng::keyed(&[7, click]).below(5000)).collect(), 0.2)
}

pub fn items() -> Result<RecordBatch> {
    table("item", (0..5000).collect(), 0.0)
}

pub fn trainer() -> Result<Trainer> {
    let items = Join::new(Source::batches([items()?]), "item");
    let data = Pipeline::read(Source::batches([clicks()?])).join(items).batch(58);
    Ok(data.train(two_towers, Sgd::new(0.1)).epochs(3).micro_batches(4))
}

fn main() {
    let run = || trainer()?.run(Flags::from_args()?);
    run().unwrap_or_else(|error| error.exit());
}
