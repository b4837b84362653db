//! What is guessed about a text file holds for all of it, is shown, can be overridden, and is announced where it may cost a row.

use epochflow::data::Csv;
use epochflow::prelude::*;

use crate::processes::Scratch;
use crate::support::*;

#[test]
fn a_first_row_is_never_lost_in_silence() {
    let scratch = Scratch::new();
    for (text, first) in [
        ("1::7::2::978301\n2::14::3::978302\n3::21::4::978303\n", "1|7|2|978301"),
        ("1::Toy Story, The (1995)::A|B\n2::Heat: 2 (1995)::C\n3::Up::D\n", "1|Toy Story, The (1995)|A|B"),
        (" 0.1  18.0  2.3\n 0.2   0.0\t7.0 \n 0.3   1.0  7.5\n", "0.1|18.0|2.3"),
        ("country,2019,2020\nA,1.5,2.5\nB,1.1,2.1\nC,1.2,2.2\n", "A|1.5|2.5"),
        ("A,2019,2020\nB,2001,2002\nC,1999,2005\n", "A|2019|2020"),
        ("2024-01-31 12:00\n2024-02-01 12:00\n2024-02-02 12:00\n", "2024-01-31T12:00:00"),
    ] {
        let rows = rows_of(scratch.write("d.txt", text)).unwrap();
        assert_eq!((rows.len(), &rows[0][..]), (3, first));
    }
    let pairs = Source::from(scratch.write("pairs.tsv", "good morning\tbonjour\nthank you\tmerci\n"));
    assert_says(warnings_of(pairs.clone()), &["taken for a header", "--header no"]);
    assert_eq!(warnings_of(pairs.clone().columns(["bonjour"])), "");
    assert_eq!(rows_of(pairs.csv(Csv::new().header(false))).unwrap().len(), 2);
    for text in ["word,tag\nthe,DET\nword,NOUN\n", "0,1\n0.5,1.5\n"] {
        assert_says(warnings_of(scratch.write("d.csv", text)), &["taken for a row", "--header yes"]);
    }
    assert_says(
        warnings_of(scratch.write("lines.txt", "The first line.\nThe second line.\n")),
        &["--format lines"],
    );
}

#[test]
fn the_way_to_quote_fits_the_whole_file() {
    let scratch = Scratch::new();
    let across_fields = scratch
        .write("fields.tsv", "y\ta\tb\n0\tplain\ttext\n1\t\"We wait.\tWe wait, he said.\"\n0\tmore\twords\n");
    assert_eq!(rows_of(&across_fields).unwrap()[1], "1|\"We wait.|We wait, he said.\"");
    let across_rows = scratch
        .write("rows.tsv", "id\ttext\ty\n1\t\"so it begins\t0\n2\tplain\t1\n3\tand ends\"\t0\n4\tlast\t1\n");
    assert_eq!(rows_of(&across_rows).unwrap().len(), 4);
    assert_says(scratch.tool("inspect rows.tsv").succeeded().stdout, &["--quoting no"]);
    assert_says(
        scratch.tool("inspect rows.tsv --quoting yes").succeeded().stdout,
        &["rows: 2", "span what look like rows"],
    );

    let far = |header: &str, filler: &str, last: &str| {
        rows_of(
            scratch.write("far.csv", format!("{header}\n{}{last}\n", format!("{filler}\n").repeat(400_000))),
        )
        .unwrap()
    };
    assert_eq!(far("id,text", "1,\"a, b\"", r#"2,"say \"hi\", twice""#)[400_000], "2|say \"hi\", twice");
    assert_eq!(far("id\ttext", "1\t\"Hi\"", "2\t\"Hi\" he said")[0], "1|\"Hi\"");

    let doubled = Source::from(scratch.write("path.csv", "id,path\n1,\"a\\\\b\"\n"));
    assert_eq!(rows_of(doubled.clone()).unwrap(), ["1|a\\\\b"]);
    assert_eq!(rows_of(doubled.csv(Csv::new().backslash_escapes(true))).unwrap(), ["1|a\\b"]);
}

#[test]
fn any_separator_can_be_given() {
    let scratch = Scratch::new();
    scratch.write("d.txt", "id ~|~ text\n1 ~|~ \"a ~|~ b\"\n2 ~|~ c~d|\n");
    assert_says(
        scratch.tool("inspect d.txt --delimiter ~|~ --head 2").succeeded().stdout,
        &["--delimiter \"~|~\"", "text=a ~|~ b", "text=c~d|"],
    );
    assert_says(scratch.tool("inspect d.txt --separator ~|~").stderr, &["--delimiter"]);
    let words = Source::from(scratch.write("words.txt", "name \t kind\n\"a b\"\tc  \n"));
    assert_eq!(rows_of(words.csv(Csv::new().delimiter(" "))).unwrap(), ["a b|c"]);
}

#[test]
fn a_refusal_names_the_true_cause() {
    let scratch = Scratch::new();
    for (name, content, cause) in [
        (
            "prose.txt",
            &b"One, two, and three.\nNo comma here.\nYes, one.\nWell, then, fine.\n"[..],
            "--format lines",
        ),
        ("svm.txt", b"0 1:0.5 7:1\n1 2:0.1\n0 1:0.2 3:1\n", "LIBSVM"),
        ("d.orc", b"ORC\x0a\x07\x00\x00\x01\x02\x00\x03\x00\x00", "is ORC"),
        ("train.bin", &[1, 0, 2, 0, 3, 0, 4, 0], "--format tokens"),
    ] {
        assert_says(rows_of(scratch.write(name, content)).unwrap_err(), &[name, cause]);
    }
}
