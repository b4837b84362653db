//! How documents are packed, as the user says it.

use serde::Serialize;

use crate::data::too_long::TooLong;
use crate::order::{Piece, best_fit, concatenate};
use crate::{Error, Result};

const LONGEST: u64 = 1 << 24;

/// How [`Pipeline::pack`](crate::Pipeline::pack) makes sequences of documents.
///
/// A document's targets are its tokens and then the end token. Each has the token before it as its input, and the
/// first has the start token. So every token is predicted exactly once, wherever the document is cut.
///
/// ```
/// use epochflow::data::{Packing, TooLong};
///
/// let pretraining = Packing::new("input_ids", 1024, 50256);
/// let answers = Packing::new("input_ids", 1024, 2).best_fit().too_long(TooLong::Drop).loss_mask("token_type_ids");
/// ```
#[derive(Clone, Debug, Serialize)]
#[must_use]
#[doc(alias("group_texts", "ConstantLengthDataset"))]
pub struct Packing {
    pub(super) column: String,
    pub(crate) length: u64,
    pub(super) start_token: u32,
    pub(super) end_token: u32,
    pub(super) best_fit: bool,
    pub(super) too_long: TooLong,
    pub(super) loss_mask: Option<String>,
}

impl Packing {
    /// Concatenates the documents of `column` into sequences of `length` targets. Only an epoch's last is short.
    ///
    /// The column holds lists of whole numbers, or texts, whose tokens are then their UTF-8 bytes.
    pub fn new(column: &str, length: u64, end_token: u32) -> Self {
        Self {
            column: column.to_owned(),
            length,
            start_token: end_token,
            end_token,
            best_fit: false,
            too_long: TooLong::Split,
            loss_mask: None,
        }
    }

    /// Keeps each document whole if it fits in a sequence, at the price of a little padding.
    #[doc(alias("bfd", "bin_packing"))]
    pub fn best_fit(self) -> Self {
        Self { best_fit: true, ..self }
    }

    /// Sets the input for a document's first token. The default is the end token.
    #[doc(alias = "bos_token")]
    pub fn start_token(self, token: u32) -> Self {
        Self { start_token: token, ..self }
    }

    /// Sets the rule for a document that exceeds a sequence, with its end token. The default splits it.
    /// The audit counts the tokens that any other rule cuts as dropped.
    pub fn too_long(self, rule: TooLong) -> Self {
        Self { too_long: rule, ..self }
    }

    /// Names a column with a boolean or a number for each token. Those with false or 0, such as a prompt's, are left
    /// out of the [mask](super::Packed::loss_mask). The end token is always in it.
    #[doc(alias("completion_only_loss", "completion_mask"))]
    pub fn loss_mask(self, column: &str) -> Self {
        Self { loss_mask: Some(column.to_owned()), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { length, start_token, end_token, .. } = *self;
        if !(1..=LONGEST).contains(&length) || i32::try_from(start_token.max(end_token)).is_err() {
            return Err(Error::settings(format!(
                "packing has a length of {length} and the end token {end_token}; choose a length from 1 to {LONGEST}, and tokens below 2^31"
            )));
        }
        Ok(())
    }

    /// Lays out the items that [`Documents::items`](super::Documents::items) gives.
    pub(crate) fn layout(&self, items: &[u64]) -> Vec<Piece> {
        if self.best_fit { best_fit(items, self.length) } else { concatenate(items, self.length) }
    }
}
