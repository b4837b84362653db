//! The programs that a new crate can start from, and generated data for each.

use std::io::Cursor;

use clap::ValueEnum;
use image::{ImageFormat, Rgb, RgbImage};
use serde_json::json;
use twox_hash::XxHash3_64;

const TOPICS: [(&str, [&str; 6]); 3] = [
    ("food", ["bread", "soup", "cheese", "kitchen", "recipe", "dinner"]),
    ("travel", ["train", "airport", "luggage", "ticket", "hotel", "journey"]),
    ("weather", ["rain", "sunshine", "storm", "wind", "snow", "forecast"]),
];
const VERBS: [&str; 5] = ["talked about", "asked about", "forgot", "wrote about", "remembered"];
const SUBJECTS: [&str; 4] = ["We", "They", "The guests", "My neighbours"];
const SHAPES: [&str; 3] = ["cross", "disc", "ring"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Template {
    /// A classifier for columns of numbers
    Table,
    /// A small transformer that learns raw text
    Text,
    /// A convolutional classifier for folders of images
    Images,
    /// Fine-tunes a text classifier from `epochflow import`
    HuggingFace,
}

impl Template {
    /// Each is an example too, so that it is compiled and tested.
    pub fn program(self) -> &'static str {
        match self {
            Self::Table => include_str!("../../../../examples/starter.rs"),
            Self::Text => include_str!("../../../../examples/starter_text.rs"),
            Self::Images => include_str!("../../../../examples/starter_images.rs"),
            Self::HuggingFace => include_str!("../../../../examples/starter_hugging_face.rs"),
        }
    }

    /// Returns each file's path in the crate, and its content.
    pub fn data(self) -> Vec<(String, Vec<u8>)> {
        let file = |name: &str, header: &str, rows: u32, row: fn(u32) -> String| {
            let lines: String = (0..rows).map(|at| row(at) + "\n").collect();
            vec![(format!("data/{name}"), format!("{header}{lines}").into())]
        };
        match self {
            Self::Table => file("spirals.csv", "x,y,label\n", 3000, spiral_point),
            Self::Text => file("sentences.jsonl", "", 2000, |row| json!({"text": sentence(row)}).to_string()),
            Self::Images => (0..600).map(shape).collect(),
            Self::HuggingFace => file("topics.jsonl", "", 600, |row| {
                json!({"text": sentence(row), "label": TOPICS[row as usize % TOPICS.len()].0}).to_string()
            }),
        }
    }
}

/// Returns a number below `bound` that depends only on the row and the purpose.
fn draw(row: u32, purpose: &str, bound: usize) -> usize {
    XxHash3_64::oneshot_with_seed(row.into(), purpose.as_bytes()) as usize % bound
}

/// The points lie on three interlocking spirals.
fn spiral_point(row: u32) -> String {
    let label = row % 3;
    let radius = f64::from(row / 3 + 1) / 1000.0;
    let angle = 2.1 * f64::from(label) + 5.0 * radius + 0.5 * f64::from(row * row).sin();
    format!("{:.4},{:.4},{label}", radius * angle.cos(), radius * angle.sin())
}

fn sentence(row: u32) -> String {
    let (_, nouns) = TOPICS[row as usize % TOPICS.len()];
    let [first, second] = ["first", "second"].map(|purpose| nouns[draw(row, purpose, nouns.len())]);
    let subject = SUBJECTS[draw(row, "subject", SUBJECTS.len())];
    let verb = VERBS[draw(row, "verb", VERBS.len())];
    format!("{subject} {verb} the {first} and the {second}.")
}

/// Draws a shape of some colour near the centre, as a PNG in the folder of its class.
fn shape(row: u32) -> (String, Vec<u8>) {
    let class = SHAPES[row as usize % SHAPES.len()];
    let color = Rgb(["red", "green", "blue"].map(|channel| 100 + draw(row, channel, 156) as u8));
    let centre = ["x", "y"].map(|axis| 16.0 + draw(row, axis, 9) as f64);
    let radius = 8.0 + draw(row, "radius", 6) as f64;
    let image = RgbImage::from_fn(40, 40, |x, y| {
        let across = (f64::from(x) - centre[0]).abs();
        let down = (f64::from(y) - centre[1]).abs();
        let is_drawn = match class {
            "cross" => across.min(down) < 2.0,
            "ring" => across.hypot(down) > radius - 3.0,
            _ => true,
        };
        if is_drawn && across.hypot(down) < radius { color } else { Rgb([20; 3]) }
    });
    let mut png = Cursor::new(Vec::new());
    image.write_to(&mut png, ImageFormat::Png).expect("a write to memory succeeds");
    (format!("data/{class}/{row}.png"), png.into_inner())
}
