//! A source of your own: a million generated points that are never stored, and a fit pass over them.
//!
//! `cargo run --release --example custom_source -- -w 2`

use std::ops::Range;
use std::sync::Arc;

use epochflow::arrow::array::{ArrayRef, Float64Array, RecordBatch};
use epochflow::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use epochflow::data::{Fit, Table};
use epochflow::prelude::*;

/// Temperatures in both scales.
struct Thermometer {
    readings: u64,
}

impl Table for Thermometer {
    fn name(&self) -> String {
        "the thermometer".to_owned()
    }

    fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(
            ["celsius", "fahrenheit"].map(|name| Field::new(name, DataType::Float64, false)).to_vec(),
        ))
    }

    fn rows(&self) -> u64 {
        self.readings
    }

    /// Change the fingerprint when `read` changes, so that an old checkpoint is refused.
    fn fingerprint(&self) -> u64 {
        1
    }

    fn read(&self, rows: Range<u64>, _columns: &[&str]) -> Result<RecordBatch> {
        let celsius = Float64Array::from_iter_values(rows.map(|row| 20.0 + 15.0 * (row as f64).sin()));
        let fahrenheit: Float64Array = celsius.unary(|degrees| 32.0 + 1.8 * degrees);
        Ok(RecordBatch::try_new(self.schema(), vec![Arc::new(celsius) as ArrayRef, Arc::new(fahrenheit)])?)
    }
}

fn line(vars: &Vars) -> Result<impl Model + use<>> {
    let layer = Dense::new(vars / "line", 1, 1)?;
    Ok(move |batch: &MicroBatch| {
        Loss::mse(&layer.forward(&batch.floats("celsius", 1)?)?, &batch.floats("fahrenheit", 1)?)
    })
}

fn train() -> Result<()> {
    let report = Pipeline::read(Source::tables([Thermometer { readings: 1_000_000 }]))
        .fit(Fit::new().standardize("celsius"))
        .batch(10_000)
        .train(line, Sgd::new(0.1))
        .run(Flags::from_args()?)?;
    let deviation = report.weights.fitted().statistics("celsius")?[0].deviation;
    println!(
        "a degree Celsius is {:.2} Fahrenheit",
        report.weights.tensors()?["line.weight"].double_value(&[0, 0]) / deviation
    );
    Ok(())
}

fn main() {
    train().unwrap_or_else(|error| error.exit());
}
