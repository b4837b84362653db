//! The flags of the library and of the programs.

use std::collections::BTreeSet;

use clap::Args;
use epochflow::Flags;

use crate::processes::{FINETUNE, GPT, RESNET, Scratch};

#[test]
fn no_shared_flag_is_lost() {
    const FLAGS: &str = "
        --batch-size --cache-mb --checkpoint-every --checkpoint-minutes --checkpoint-store --column-names
        --dates --decimal --early-stop --encoding --epochs --eval --eval-batch-size --eval-batches
        --eval-every --eval-every-epochs --evaluate --follow-files --format --header --help --hostfile
        --init-weights --keep-best --keep-checkpoints --keys --log-samples --lr --max-steps --meet
        --micro-batches --missing --new-weights --nulls --out --patience --prebatch-size --predict
        --prefetch --process --processes --readers --replace-predictions --report --resume --seed
        --separator --shuffle-buffer --skip-bad-rows --skip-lines --steps --test --text --threads
        --threads-per-worker --timeout --token-file --train --validation-split --zerocopy -h -n -p -r -w -z
        --device --idle-spin --precision --progress-mode --refit --timeline --workers";
    let command = Flags::augment_args(clap::Command::new("program"));
    let (added, first): (Vec<_>, Vec<_>) =
        command.get_arguments().partition(|flag| flag.get_id().as_str().starts_with("epochflow."));
    let names = first.iter().flat_map(|flag| {
        let longs = flag.get_long().into_iter().chain(flag.get_all_aliases().into_iter().flatten());
        let shorts = flag.get_short().into_iter().chain(flag.get_all_short_aliases().into_iter().flatten());
        longs.map(|name| format!("--{name}")).chain(shorts.map(|name| format!("-{name}")))
    });
    assert_eq!(
        names.collect::<BTreeSet<_>>(),
        FLAGS.split_whitespace().map(str::to_owned).collect(),
        r#"FLAGS is closed, as a program may use any other name; declare a new flag with id = "epochflow.NAME""#
    );

    // The ids of flags and groups can clash with a program's fields and structs.
    for flag in first {
        let name = flag.get_visible_aliases().map_or(flag.get_long().unwrap(), |aliases| aliases[0]);
        assert_eq!(flag.get_id().as_str(), name.replace('-', "_"));
    }
    let groups: BTreeSet<_> = command.get_groups().map(|group| group.get_id().as_str()).collect();
    assert_eq!(groups, ["Cluster", "Flags", "Reading"].into(), "give a new struct of flags #[group(skip)]");

    // Each flag that was added later is listed, so that it is guarded from its first release.
    const ADDED: [&str; 10] = [
        "eval-set",
        "wire",
        "shard-tables",
        "batch-norm",
        "log-norms",
        "rename-weights",
        "transpose-weights",
        "delimiter",
        "quoting",
        "backslash-escapes",
    ];
    assert_eq!(added.iter().map(|flag| flag.get_long().unwrap()).collect::<Vec<_>>(), ADDED);
    for flag in added {
        assert_eq!(flag.get_id().as_str(), format!("epochflow.{}", flag.get_long().unwrap()));
        assert!(!flag.is_required_set() && flag.get_short().is_none(), "{}", flag.get_id());
    }
}

#[test]
fn no_flag_of_a_program_is_lost() {
    const EPOCHFLOW: &str = concat!(env!("PROGRAMS"), "/epochflow");
    const AUGMENTATION: &str = "--color-jitter --crop-padding --crop-scale --cutmix --label-smoothing --mixup --no-flip --random-erasing";
    let programs = [
        (
            GPT,
            "",
            "--context --dropout --ema --end-token --heads --input --layers --mix --muon-lr --optimizer --recompute
             --sample --stopping-strategy --tokenizer --vocabulary --width adamw muon first-exhausted all-exhausted",
        ),
        (
            FINETUNE,
            "",
            "--batch-tokens --freeze --input --label --lora --lora-alpha --lora-targets --max-length --model --no-decay
             --no-packing --too-long --warmup-ratio --weight-decay",
        ),
        (FINETUNE, "", AUGMENTATION),
        (RESNET, "", "--classes --image --label --local-batch-norm --side"),
        (RESNET, "", AUGMENTATION),
        (
            EPOCHFLOW,
            "import",
            "--labels --out --python --task text-classification token-classification causal-lm image-classification",
        ),
        (EPOCHFLOW, "new", "--git --path --template table text images hugging-face"),
    ];
    for (program, command, words) in programs {
        let help = Scratch::new().launch(program, &format!("{command} --help")).wait().succeeded().stdout;
        let found: BTreeSet<_> = help.split(|one: char| !one.is_alphanumeric() && one != '-').collect();
        let lost: Vec<_> = words.split_whitespace().filter(|word| !found.contains(word)).collect();
        assert!(lost.is_empty(), "{program} {command} has lost {lost:?}");
    }
}
