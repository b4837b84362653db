//! Decoding and transforming images, against Pillow and torchvision.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex};

use epochflow::arrow::array::*;
use epochflow::arrow::datatypes::{DataType, Field};
use epochflow::data::Pixels;
use epochflow::nn::Mixup;
use epochflow::prelude::*;
use epochflow::tch::Kind;

use crate::processes::Scratch;
use crate::support::*;

fn decoded(source: impl Into<Source>, pixels: Pixels, workers: usize) -> Tensor {
    let samples =
        collect(Pipeline::read(source).shuffle_buffer(0).decode_images("image", pixels), workers).unwrap().0;
    samples.tensor("image").unwrap().to_kind(Kind::Float)
}

fn expected(scratch: &Scratch) -> BTreeMap<String, Tensor> {
    Tensor::read_safetensors(scratch.path("expected.safetensors")).unwrap().into_iter().collect()
}

fn distance(found: &Tensor, expected: &Tensor) -> f64 {
    (found - expected).abs().mean(None).double_value(&[])
}

fn column(values: ArrayRef) -> Source {
    Source::batches([table([("image", values)])])
}

#[test]
fn every_format_size_and_orientation_is_within_two_levels_of_torchvision() {
    let scratch = Scratch::new();
    let names = scratch.vision("formats", &[]);
    for (way, pixels) in [
        ("squashed", Pixels::rgb(48, 64)),
        ("center", Pixels::rgb(48, 48).resize_shorter_side(56)),
        ("bicubic", Pixels::rgb(48, 64).resize(60, 70).bicubic()),
        ("grey", Pixels::grey(48, 64)),
    ] {
        let found = decoded(scratch.path("all"), pixels, 2);
        let expected = &expected(&scratch)[way];
        assert_eq!(found.size(), expected.size());
        println!("{way}: {:.3} on average", distance(&found, expected));
        for at in 0..found.size()[0] {
            let distance = distance(&found.get(at), &expected.get(at));
            assert!(distance < 2.0, "{way}, {}: {distance}", names[at as usize]);
        }
    }

    let pixels =
        |settings| Vec::<f32>::try_from(decoded(scratch.path("drawn.png"), settings, 1).view([-1])).unwrap();
    assert_eq!(pixels(Pixels::rgb(1, 2)), [0.0, 100.0, 0.0, 50.0, 0.0, 0.0]);
    assert_eq!(pixels(Pixels::rgb(1, 2).background([255; 3])), [255.0, 227.0, 255.0, 177.0, 255.0, 127.0]);
    for (name, warning) in [("drawn.png", "transparent"), ("profile.jpg", "colour profile")] {
        let report = collect(Pipeline::read(scratch.path(name)).decode_images("image", Pixels::rgb(2, 2)), 1)
            .unwrap()
            .1;
        assert_says(report.warnings.last().unwrap(), &[name, warning]);
    }

    let jpeg = scratch.bytes("all/0/plain.jpg");
    scratch.write("broken/0/cut.jpg", &jpeg[..jpeg.len() - 100]);
    scratch.write("broken/0/empty.jpg", "");
    scratch.write("broken/0/webp.jpg", scratch.bytes("all/0/lossy.webp"));
    scratch.write("broken/0/moving.gif", scratch.bytes("moving.gif"));
    let cells: ArrayRef = Arc::new(BinaryArray::from_iter_values([&jpeg[..], b"<html>", b"<html>"]));
    write_parquet(&scratch.path("late.parquet"), &table([("photo", cells)]), 1);
    assert_says(scratch.tool("inspect late.parquet --check").stdout, &["2 bad rows"]);
    let checked = scratch.tool("inspect broken --check");
    assert_says(checked.stdout, &["cut short", "is empty", "GIF", "3 bad rows"]);
    assert_says(checked.stderr, &["--skip-bad-rows 3"]);
    assert_eq!(
        decoded(Source::from(scratch.path("broken")).skip_bad_rows(3), Pixels::grey(2, 2), 1).size()[0],
        1
    );
}

#[test]
fn random_transforms_have_torchvisions_distribution_on_any_workers() {
    let scratch = Scratch::new();
    scratch.vision("draws", &[]);
    let ramps = column(Arc::new(BinaryArray::from_iter_values(vec![scratch.bytes("ramp.png"); 3000])));
    let plain = Pixels::rgb(16, 16);
    for (way, pixels) in [
        ("resized", plain.random_resized_crop(0.1..=0.9)),
        ("padded", plain.random_crop_with_padding(4)),
        ("flipped", plain.random_horizontal_flip()),
        ("jittered", plain.color_jitter(0.4, 0.5, 0.6, 0.2)),
    ] {
        let drawn = decoded(ramps.clone(), pixels, 1);
        let moments = Tensor::stack(&[drawn.mean_dim(0, false, None), drawn.std_dim(0, true, false)], 0);
        let distance = distance(&moments, &expected(&scratch)[way]);
        assert!(distance < 2.0, "{way}: {distance}");
    }
    let unchanged = decoded(ramps.clone(), plain, 1);
    let erased = decoded(ramps.clone(), plain.random_erasing(0.5), 1).ne_tensor(&unchanged).any_dim(1, false);
    let areas = erased.flatten(1, 2).mean_dim(1, false, Kind::Double);
    assert!((areas.gt(0.0).mean(Kind::Double).double_value(&[]) - 0.5).abs() < 0.03);
    assert!((areas.mean(None).double_value(&[]) - 0.5 * 0.175).abs() < 0.01);

    let all = plain
        .random_resized_crop(0.1..=1.0)
        .random_horizontal_flip()
        .color_jitter(0.4, 0.4, 0.4, 0.1)
        .random_erasing(0.5);
    assert!(decoded(ramps.clone(), all, 1).equal(&decoded(ramps.clone(), all, 3)));
    let center = unchanged.get(0).mean(None).double_value(&[]);
    let brightness = |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| Loss::per_row(&(batch.floats("image", 768)? + &weight * 0.0)))
    };
    let trainer =
        Pipeline::read(ramps).decode_images("image", all).train(brightness, Sgd::new(0.0)).max_steps(1);
    let report = run(trainer.eval_on(scratch.path("ramp.png")), 1).unwrap();
    assert!((report.evaluations[0].loss - center).abs() < 1e-3);
}

#[test]
fn arrays_are_transformed_like_encoded_images() {
    let nested = |values: Vec<f32>, shape: &[i32]| {
        column(shape.iter().rev().fold(Arc::new(Float32Array::from(values)) as ArrayRef, |items, &len| {
            Arc::new(FixedSizeListArray::new(
                Arc::new(Field::new_list_field(items.data_type().clone(), true)),
                len,
                items,
                None,
            ))
        }))
    };
    let planar = Tensor::arange(12, (Kind::Float, epochflow::tch::Device::Cpu)).view([1, 3, 2, 2]);
    let values = |tensor: Tensor| Vec::<f32>::try_from(tensor.reshape([-1])).unwrap();
    let pixels = Pixels::rgb(2, 2).resize(2, 2);
    for (tensor, shape) in
        [(planar.permute([0, 2, 3, 1]), &[2, 2, 3][..]), (planar.copy(), &[3, 2, 2]), (planar.copy(), &[12])]
    {
        assert!(decoded(nested(values(tensor), shape), pixels, 1).equal(&planar), "{shape:?}");
    }
    let read = |source, pixels| collect(Pipeline::read(source).decode_images("image", pixels), 1);
    assert_says(read(nested(vec![300.0; 4], &[4]), pixels).unwrap_err(), &["row 0", "from 0 to 255"]);
    assert_warns(
        &read(nested(vec![0.25; 4], &[4]), Pixels::grey(2, 2)).unwrap().1,
        &["multiply them by 255"],
    );
    assert_says(
        read(nested(vec![1.0; 4], &[4]), pixels.random_erasing(2.0)).unwrap_err(),
        &["probability 2"],
    );

    let parts: [(_, ArrayRef); 2] = [
        ("bytes", new_null_array(&DataType::Binary, 1)),
        ("path", Arc::new(StringArray::from(vec!["0.png"]))),
    ];
    let paths = column(Arc::new(StructArray::try_from(parts.to_vec()).unwrap()));
    assert_says(read(paths, pixels).unwrap_err(), &["holds only paths"]);
}

#[test]
fn folders_keep_the_labels_that_the_weights_have_learnt() {
    let scratch = Scratch::new();
    let jpeg = fs::read(fixture("colours.jpg")).unwrap();
    ["all/ant", "all/bee", "all/cat", "two/bee", "two/cat", "other/bee", "other/dog"]
        .iter()
        .for_each(|folder| drop(scratch.write(&format!("{folder}/0.jpg"), &jpeg)));
    let labels = |folder: &str| {
        Pipeline::read(scratch.path(folder))
            .map(|samples| Ok(table([("value", samples.column("label")?.clone())])))
            .batch(1)
    };
    run(Witness::default().train(labels("all")).out(scratch.path("first")), 1).unwrap();

    let witness = Witness::default();
    let tuned = |folder: &str| {
        witness
            .train(labels(folder))
            .init_weights(scratch.path("first/model.safetensors"))
            .out(scratch.path(&format!("{folder}-run")))
    };
    run(tuned("two").max_steps(1), 1).unwrap();
    assert_eq!(run(tuned("two").resume(), 1).unwrap().weights.fitted().classes(), ["ant", "bee", "cat"]);
    assert_eq!(sorted(witness.epoch(0)), [1, 2]);
    assert_warns(&run(tuned("other"), 1).unwrap(), &["has not learnt the class \"dog\""]);

    let witness = Witness::default();
    run(witness.train(labels("all")).then(labels("two"), Sgd::new(0.1)), 1).unwrap();
    assert_eq!(sorted(witness.epoch(1)), [1, 2]);
}

#[test]
fn a_mixed_image_has_its_targets_shares_of_the_two_classes() {
    for (mixup, cutmix) in [(0.4, 0.0), (0.0, 1.0), (0.4, 1.0)] {
        let shares = Arc::new(Mutex::new(Vec::new()));
        let seen = shares.clone();
        let model = move |vars: &Vars| {
            let weight = vars.parameter("weight", &[], Init::Constant(0.0));
            let seen = seen.clone();
            Ok(move |batch: &MicroBatch| {
                // Each image is lit in its own class's channel.
                let classes = batch.classes("value", 40)?;
                let images = classes
                    .one_hot(40)
                    .to_kind(Kind::Float)
                    .view([-1, 40, 1, 1])
                    .expand([-1, -1, 12, 9], false);
                let (mixed, targets) = Mixup::new(mixup, cutmix)?.forward(&images, &classes, 40, batch)?;
                assert_close(&mixed.flatten(2, 3).mean_dim(2, false, None), &targets, 1e-5, "shares");
                assert_eq!(mixed.frac().any().int64_value(&[]) == 0, mixup == 0.0);
                seen.lock().unwrap().extend(Vec::<f32>::try_from(
                    targets.gather(1, &classes.view([-1, 1]), false).view([-1]),
                )?);
                Loss::global(&weight)
            })
        };
        let report = run(counting(40).batch(40).train(model, Sgd::new(0.0)).epochs(10), 2).unwrap();
        assert_warns(&report, &["Mixup", "--micro-batches"]);
        let mean = shares.lock().unwrap().iter().sum::<f32>() / 400.0;
        assert!((0.42..0.8).contains(&mean), "{mean}");
    }
}
