//! Runs a trainer on a cluster.
//!
//! `training` opens the run directory and the data. Then worker 0 runs the `coordinator`, which makes every
//! decision, and all workers run a `worker_loop`, which carries out its commands.

mod checks;
mod claim;
mod coordinator;
mod entry;
mod fitting;
mod following;
mod inference;
mod mixtures;
mod opening;
mod plans;
mod run_json;
mod scoring;
mod training;
mod worker_loop;
