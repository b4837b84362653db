//! `epochflow import`: runs the scripts beside this file in the user's Python, and checks what they have made.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use clap::ValueEnum;

use crate::libtorch;
use crate::support::{Result, say, tools};

/// They are part of the program, so that an installed copy needs no checkout.
const SCRIPTS: [(&str, &str); 3] = [
    ("import_model.py", include_str!("import_model.py")),
    ("import_graphs.py", include_str!("import_graphs.py")),
    ("import_images.py", include_str!("import_images.py")),
];
/// Prints the packages that are missing, without the seconds that importing them would take.
const FIND_MISSING: &str =
    "import importlib.util as u; print(*[p for p in ('torch', 'transformers') if not u.find_spec(p)])";

#[derive(clap::Args)]
pub struct Arguments {
    /// A model's name on the Hugging Face Hub, or a folder from save_pretrained
    #[arg(value_name = "NAME_OR_DIRECTORY")]
    model: OsString,

    /// What the model is to be trained for
    #[arg(long, value_enum)]
    task: Task,

    /// The number of classes; by default that of the model's own head
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    labels: Option<u32>,

    /// The folder to make
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// An interpreter that has torch and transformers; by default python3, or else the one that libtorch came with
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

/// The library has the same tasks in `nn::Task`, but this program must start without it.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Task {
    TextClassification,
    TokenClassification,
    CausalLm,
    ImageClassification,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let out = &self.out;
        if self.task == Task::CausalLm && self.labels.is_some() {
            return Err("a language model has no classes; leave out --labels".to_owned());
        }
        if out.exists() && fs::read_dir(out).map_or(true, |mut entries| entries.next().is_some()) {
            return Err(format!("{out:?} is in the way; remove it, or choose another --out"));
        }
        let python = self.find_python()?;
        let cannot_write = |cause| format!("cannot write {out:?}: {cause}; check the path and the disk");
        // The folder gets its name only when it is whole and checked.
        let parent =
            std::path::absolute(out).map_err(cannot_write)?.parent().map(Path::to_owned).unwrap_or_default();
        fs::create_dir_all(&parent).map_err(cannot_write)?;
        let work = tempfile::Builder::new().prefix(".import-").tempdir_in(parent).map_err(cannot_write)?;
        SCRIPTS
            .iter()
            .try_for_each(|(name, code)| fs::write(work.path().join(name), code))
            .map_err(cannot_write)?;
        // Ctrl-C then ends only Python, so that the unfinished folder is still removed.
        signal_hook::flag::register(signal_hook::consts::SIGINT, std::sync::Arc::new(false.into()))
            .map_err(cannot_write)?;
        let made = work.path().join("model");

        let task = self.task.to_possible_value().expect("every task has a name");
        let mut command = Command::new(&python);
        command.arg(work.path().join(SCRIPTS[0].0)).arg(&self.model).arg(task.get_name()).arg(&made);
        let status = command.args(self.labels.map(|labels| labels.to_string())).status();
        match status.map_err(|cause| format!("cannot start {python:?}: {cause}"))? {
            status if status.success() => {}
            status => {
                return Err(format!("{:?} was not imported ({status}), and nothing was written", self.model));
            }
        }
        probe("exported", &made)?;
        if self.task != Task::ImageClassification {
            probe("tokenizer", &made)?;
        }
        fs::rename(&made, out).map_err(cannot_write)?;
        say(&format!(
            "imported {:?}; train it with finetune --model {out:?}, or in your own pipeline",
            self.model
        ));
        Ok(())
    }

    fn find_python(&self) -> Result<PathBuf> {
        // A wheel's libtorch is in ENVIRONMENT/lib/pythonX.Y/site-packages/torch.
        let beside_libtorch =
            libtorch::own().ancestors().nth(4).map(|environment| environment.join("bin/python"));
        let candidates = match &self.python {
            Some(given) => vec![given.clone()],
            None => [PathBuf::from("python3")].into_iter().chain(beside_libtorch).collect(),
        };
        let mut found = Vec::new();
        for python in &candidates {
            // In the root, no folder of the user's can pass for a package.
            let program = if python.components().count() > 1 {
                std::path::absolute(python).unwrap_or_default()
            } else {
                python.clone()
            };
            let output = Command::new(program)
                .args(["-c", FIND_MISSING])
                .current_dir("/")
                .stdin(Stdio::null())
                .output();
            let Some(output) = output.ok().filter(|output| output.status.success()) else { continue };
            let missing: Vec<_> =
                String::from_utf8_lossy(&output.stdout).split_whitespace().map(str::to_owned).collect();
            if missing.is_empty() {
                return Ok(python.clone());
            }
            found.push((python, missing));
        }
        let Some((python, missing)) = found.into_iter().min_by_key(|(_, missing)| missing.len()) else {
            return Err(format!(
                "{:?} does not run as Python; name an interpreter with --python",
                candidates[0]
            ));
        };
        let pinned = |package: &String| {
            if package == "torch" { format!("torch=={}", libtorch::VERSION) } else { package.clone() }
        };
        Err(format!(
            "{python:?} lacks {}; run {python:?} -m pip install {}, or name another interpreter with --python",
            missing.join(" and "),
            missing.iter().map(pinned).collect::<Vec<_>>().join(" ")
        ))
    }
}

/// Reads a part of the folder as a run would, and passes its warnings on.
fn probe(subject: &str, folder: &Path) -> Result<()> {
    let output = tools()?
        .args(["probe", subject])
        .arg(folder)
        .output()
        .map_err(|cause| format!("cannot check the model: {cause}"))?;
    String::from_utf8_lossy(&output.stdout).lines().for_each(|warning| say(&format!("warning: {warning}")));
    if output.status.success() {
        return Ok(());
    }
    Err(String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("error: ").to_owned())
}
