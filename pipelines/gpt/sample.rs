//! A callback that continues a prompt after each evaluation.

use std::sync::Arc;

use epochflow::Rng;
use epochflow::arrow::array::{ArrayRef, AsArray, ListArray, RecordBatch};
use epochflow::arrow::datatypes::{Float32Type, Int64Type};
use epochflow::callbacks::{Callback, Run, Setup};
use epochflow::prelude::*;
use epochflow::reports::Evaluation;

use crate::vocabulary::Vocabulary;

const MOST_TOKENS: usize = 200;
const TEMPERATURE: f64 = 0.8;

pub struct Sample {
    pub prompt: Vec<u32>,
    pub vocabulary: Vocabulary,
    pub context: usize,
}

impl Callback for Sample {
    fn check(&self, setup: &Setup) -> Result<()> {
        if setup.evaluates {
            Ok(())
        } else {
            Err(Error::user("--sample follows each evaluation; give --eval too"))
        }
    }

    fn on_evaluation(&mut self, _: &Evaluation, run: &mut Run) -> Result<()> {
        let mut rng = Rng::keyed(&[run.steps()]);
        let mut tokens = [&[self.vocabulary.end_token], &self.prompt[..]].concat();
        for _ in 0..MOST_TOKENS {
            let recent =
                tokens[tokens.len().saturating_sub(self.context)..].iter().map(|&id| Some(i64::from(id)));
            let ids: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>([Some(recent)]));
            let predicted = run.predict(RecordBatch::try_from_iter([("input_ids", ids)])?)?;
            match draw(
                predicted["logits"].as_fixed_size_list().values().as_primitive::<Float32Type>().values(),
                &mut rng,
            ) {
                token if token == self.vocabulary.end_token => break,
                token => tokens.push(token),
            }
        }
        self.vocabulary.decode(&tokens[1..])?.lines().for_each(|line| run.say(format!("| {line}")));
        Ok(())
    }
}

/// Draws from the softmax of the logits, as their maximum once each has Gumbel noise.
fn draw(logits: &[f32], rng: &mut Rng) -> u32 {
    let noisy = logits.iter().map(|&logit| f64::from(logit) / TEMPERATURE - (-rng.uniform().ln()).ln());
    (0..).zip(noisy).max_by(|left, right| left.1.total_cmp(&right.1)).map_or(0, |(token, _)| token)
}
