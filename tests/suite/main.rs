//! All integration tests, in one binary because each takes long to link.

mod audit;
mod bad_rows;
mod callbacks;
mod command_line;
mod embeddings;
mod evaluation;
mod failures;
mod features;
mod fit;
mod following;
mod formats;
mod gradients;
mod inputs;
mod joining;
mod kills;
mod launcher;
mod layers;
#[cfg(feature = "object-stores")]
mod object_stores;
mod once;
mod optimizers;
mod oracle;
mod phases;
mod processes;
mod pytorch;
mod real_data;
mod recipes;
mod recurrent;
mod resume;
mod river;
mod schedules;
mod support;
mod text;
mod tools;
mod torch_script;
mod wide_and_deep;
