//! Lists and texts of any length, and a loss per token.

use std::sync::Arc;

use epochflow::arrow::array::*;
use epochflow::arrow::datatypes::{Float32Type, Int32Type};
use epochflow::metrics::{Accuracy, Metric};
use epochflow::prelude::*;
use epochflow::tch::{Kind, Reduction};
use epochflow::timely::dataflow::operators::Inspect;
use epochflow::{ErrorKind, Trainer};

use crate::support::*;

const TEXTS: [&str; 7] = ["a much longer text than the others", "", "", "é", "ab", "x", "tokens"];

fn samples(column: impl Array + 'static) -> Samples {
    Source::batches([table([("list", Arc::new(column) as ArrayRef)])]).load().unwrap()
}

/// Guesses each byte from the one before it.
pub fn bigrams() -> Trainer {
    bigrams_with(7, Sgd::new(1.0))
}

fn bigrams_with(batch: u64, recipe: impl Into<Recipe>) -> Trainer {
    let texts = table([("text", Arc::new(StringArray::from(TEXTS.to_vec())) as ArrayRef)]);
    let model = |vars: &Vars| {
        let table = Embedding::new(vars / "table", 256, 256, Init::Normal(1.0))?;
        Ok(move |batch: &MicroBatch| {
            let ([bytes], mask) = batch.padded(["text"])?;
            let earlier = bytes.constant_pad_nd([1, -1]) * &mask;
            Loss::masked_cross_entropy(&table.forward(&earlier, batch)?, &bytes, &mask)
        })
    };
    Pipeline::read(Source::batches([texts])).shuffle_buffer(0).batch(batch).train(model, recipe)
}

#[test]
fn a_loss_per_token_is_that_of_the_texts_without_padding() {
    let start = run(bigrams().max_steps(0), 1).unwrap().weights.tensors().unwrap();
    let weight = start["table.weight"].set_requires_grad(true);
    let pairs = TEXTS.iter().flat_map(|text| [0].into_iter().chain(text.bytes()).zip(text.bytes()));
    let (before, after): (Vec<_>, Vec<_>) =
        pairs.map(|(one, next)| (i64::from(one), i64::from(next))).unzip();
    let logits = weight.index_select(0, &Tensor::from_slice(&before));
    let loss =
        logits.cross_entropy_loss::<Tensor>(&Tensor::from_slice(&after), None, Reduction::Mean, -100, 0.0);
    loss.backward();
    // With 7 workers, two have no token at all.
    for workers in [1, 3, 7] {
        let report = run(bigrams(), workers).unwrap();
        assert!((report.epochs[0].loss - loss.double_value(&[])).abs() < 1e-5);
        assert_close(
            &report.weights.tensors().unwrap()["table.weight"],
            &(&weight - weight.grad()),
            1e-6,
            "the table",
        );
    }
}

/// Momentum would move a row that only the padding has looked up.
#[test]
fn the_padding_moves_no_row_of_a_table() {
    let [one, four] = [1, 4].map(|workers| {
        let trainer = bigrams_with(4, Sgd::new(1.0).momentum(0.9)).epochs(3);
        run(trainer, workers).unwrap().weights.tensors().unwrap().remove("table.weight").unwrap()
    });
    assert_close(&four, &one, 1e-5, "the table");
}

#[test]
fn lists_keep_their_type_and_their_inner_dimensions() {
    let lists = [vec![9], vec![1, 2], vec![], vec![3]].map(|list| Some(list.into_iter().map(Some)));
    let all = samples(ListArray::from_iter_primitive::<Int32Type, _, _>(lists));
    let ([values], mask) = all.slice(1, 3).padded(["list"]).unwrap();
    assert_eq!(values.kind(), Kind::Int);
    assert_eq!(Vec::<Vec<i32>>::try_from(values).unwrap(), [[1, 2], [0, 0], [3, 0]]);
    assert_eq!(Vec::<Vec<bool>>::try_from(mask).unwrap(), [[true, true], [false, false], [true, false]]);
    assert_eq!(all.slice(2, 1).padded(["list"]).unwrap().0[0].size(), [1, 1]);
    assert_eq!(all.slice(0, 0).padded(["list"]).unwrap().0[0].size(), [0, 1]);

    let mut empty = ListBuilder::new(FixedSizeListBuilder::new(Float32Builder::new(), 80));
    empty.append(true);
    assert_eq!(samples(empty.finish()).padded(["list"]).unwrap().0[0].size(), [1, 1, 80]);

    let frames = |rows: &[&[&[f32]]]| {
        let mut lists = ListBuilder::new(ListBuilder::new(PrimitiveBuilder::<Float32Type>::new()));
        for row in rows {
            row.iter().for_each(|frame| lists.values().append_value(frame.iter().copied().map(Some)));
            lists.append(true);
        }
        samples(lists.finish()).padded(["list"])
    };
    let ([values], _) = frames(&[&[&[1.0, 2.0]], &[&[3.0, 4.0], &[5.0, 6.0]]]).unwrap();
    assert_eq!(
        Vec::<Vec<Vec<f32>>>::try_from(values).unwrap(),
        [[[1.0, 2.0], [0.0, 0.0]], [[3.0, 4.0], [5.0, 6.0]]]
    );
    let ragged = frames(&[&[&[1.0, 2.0], &[1.0, 2.0]], &[&[3.0]]]).unwrap_err();
    assert_says(ragged, &["sample 1: ", "a list of 1 beside a list of 2"]);
}

#[test]
fn misuse_is_named() {
    let null = samples(StringArray::from(vec![Some("a"), None])).padded(["list"]).unwrap_err();
    assert_says(null, &["sample 1: ", "holds a null"]);
    let npy = std::fs::read(fixture("records.npy")).unwrap();
    assert_says(samples(BinaryArray::from_vec(vec![&npy])).padded(["list"]).unwrap_err(), &["npy values"]);
    let scalars = samples(Int64Array::from(vec![1]));
    assert_says(scalars.padded(["list"]).unwrap_err(), &["not lists or text"]);
    assert_says(scalars.floats("list", -1).unwrap_err(), &["a width is -1"]);
    let ([bytes], mask) = samples(StringArray::from(vec!["abc", "a"])).padded(["list"]).unwrap();
    let classes_first = Tensor::zeros([2, 256, 3], (Kind::Float, bytes.device()));
    assert_says(
        Loss::masked_cross_entropy(&classes_first, &bytes, &mask).unwrap_err(),
        &["[2, 256, 3]", "[..., classes]"],
    );
    let too_few = Tensor::zeros([2, 3, 98], (Kind::Float, bytes.device()));
    let classes = bytes.to_kind(Kind::Int64);
    assert_says(
        Loss::masked_cross_entropy(&too_few, &bytes, &mask).unwrap_err(),
        &["98 is out", "for each class"],
    );
    assert_says(
        Loss::cross_entropy(&too_few, &classes).unwrap_err(),
        &["[2, 3, 98]", "masked_cross_entropy"],
    );
    assert_says(Accuracy.measure(&too_few, &classes).unwrap_err(), &["for tokens"]);
    assert_says(
        Predictions::new().unpadded("tags", &classes.tr(), &mask).unwrap_err(),
        &["[rows, length, ...]"],
    );
}

#[test]
fn an_operator_raises_its_error_on_every_process() {
    let trainer = |_| {
        let pipeline = counting(10).operator(|stream, _| {
            stream.inspect(|samples| _ = samples.column("absent").unwrap_or_else(|error| error.raise()))
        });
        Witness::default().train(pipeline)
    };
    for error in run_over_tcp(2, 1, trainer).into_iter().map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::Data);
        assert!(error.to_string().contains("\"absent\"") && !error.to_string().contains("panic"), "{error}");
    }
}
