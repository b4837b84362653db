//! All integration tests, in one binary because each takes long to link.

mod audit;
mod callbacks;
mod command_line;
mod evaluation;
mod failures;
mod gradients;
mod inputs;
mod kills;
mod layers;
mod once;
mod optimizers;
mod oracle;
mod phases;
mod processes;
mod pytorch;
mod real_data;
mod recipes;
mod resume;
mod schedules;
mod support;
mod torch_script;
