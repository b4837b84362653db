//! `epochflow report`: one page, with no script and no link to anything, on one run or several.

mod axis;
mod chart;
mod command;
mod curve;
mod curves;
mod html;
mod logs;
mod page;
mod run;
mod settings;
mod speed;
mod timing;
mod verdicts;

pub(super) use command::Arguments;
