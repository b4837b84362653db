//! The flags for low-rank adapters.

use epochflow::nn::{LoraConfig, PretrainedModel};
use epochflow::prelude::*;

#[derive(clap::Args, Clone)]
pub struct Lora {
    /// Train only the head and adapters of this rank, which are merged into RUN/pretrained
    #[arg(long = "lora", value_name = "RANK")]
    rank: Option<i64>,

    /// The adapters count alpha / rank times; by default twice the rank
    #[arg(long = "lora-alpha", value_name = "X", requires = "rank")]
    alpha: Option<f64>,

    /// The last parts of the adapted layers' names, such as q_proj; by default all linear layers
    #[arg(long = "lora-targets", value_name = "NAME", num_args = 1.., value_delimiter = ',', requires = "rank")]
    targets: Vec<String>,
}

impl Lora {
    pub fn is_on(&self) -> bool {
        self.rank.is_some()
    }

    pub fn add_to(&self, model: PretrainedModel, vars: &Vars) -> Result<PretrainedModel> {
        let Some(rank) = self.rank else { return Ok(model) };
        let config = LoraConfig::new(rank).target_modules(&self.targets);
        model.lora(vars, &self.alpha.into_iter().fold(config, LoraConfig::alpha))
    }
}
