//! The flags for low-rank adapters.

use std::fmt;

use epochflow::nn::PretrainedModel;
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

    fn rank_and_alpha(&self) -> Option<(i64, f64)> {
        self.rank.map(|rank| (rank, self.alpha.unwrap_or(2.0 * rank as f64)))
    }

    pub fn add_to(&self, model: PretrainedModel, vars: &Vars) -> Result<PretrainedModel> {
        let Some((rank, alpha)) = self.rank_and_alpha() else { return Ok(model) };
        model.lora(vars, rank, alpha, &self.targets.iter().map(String::as_str).collect::<Vec<_>>())
    }
}

impl fmt::Display for Lora {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank_and_alpha() {
            Some((rank, alpha)) => {
                write!(formatter, "rank {rank}, alpha {alpha}, targets {:?}", self.targets)
            }
            None => formatter.write_str("off"),
        }
    }
}
