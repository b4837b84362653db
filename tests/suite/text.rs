//! Text as people save it gives the clean file's rows, or a message that names the cause.

use epochflow::data::{Csv, DateOrder};
use epochflow::prelude::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;

use crate::processes::Scratch;
use crate::support::*;

const CLEAN: &str =
    "name,day,price,ok\nZoë,2024-01-15,1234.5,true\n\"Li, X\",2024-02-03,,false\nNA,2024-11-30,-7,true\n";
const ROWS: [&str; 3] =
    ["Zoë|2024-01-15|1234.5|true", "Li, X|2024-02-03|null|false", "NA|2024-11-30|-7.0|true"];

fn read(content: impl AsRef<[u8]>, adjust: impl Fn(Source) -> Source) -> Result<Vec<String>> {
    let scratch = Scratch::new();
    rows_of(adjust(scratch.write("table", content).into()))
}

fn latin1(text: &str) -> Vec<u8> {
    text.chars().map(|one| u8::try_from(one).unwrap()).collect()
}

fn changed(pairs: &[(&str, &str)]) -> String {
    pairs.iter().fold(CLEAN.to_owned(), |text, (old, new)| {
        assert!(text.contains(old));
        text.replace(old, new)
    })
}

#[test]
fn spellings_of_one_table_give_its_rows() {
    let semicolons = changed(&[(",", ";"), ("Li;", "Li,")]);
    let texts = [
        CLEAN.to_owned(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace('\n', "\r"),
        changed(&[("\n", "\n  \n,,,\n")]),
        format!("Sales, as exported\nOn,2024-12-01\n\n{CLEAN}"),
        format!("Sales,,,\n,,,\n{CLEAN}"),
        format!("sep=;\n{semicolons}"),
        semicolons.replace("1234.5", "1.234,5"),
        changed(&[(",", "\t"), ("Li\t", "Li,"), ("1234.5", "1234,5")]),
        changed(&[(",", " , "), ("Li , ", "Li,")]),
        changed(&[("\n", ",\n")]),
        changed(&[("name,day,price", " NAME ,Day,\"price \""), ("true", "TRUE"), ("ë", "e\u{308}")]),
        changed(&[("1234.5", "\"1,234.5\""), ("-7", "−7"), (",,", ",N/A,")]),
        changed(&[("2024-01-15", "15/01/2024"), ("2024-02-03", "03/02/2024"), ("2024-11-30", "30 Nov 2024")]),
        changed(&[("2024-01-15", "1/15/2024"), ("2024-02-03", "2/3/2024"), (",,", ",?,")]),
    ];
    let named = |source: Source| source.columns(["name", "day", "price", "ok"]);
    texts.iter().for_each(|text| assert_eq!(read(text, named).unwrap(), ROWS, "{text}"));

    let utf16 = |mark: &str, order: fn(u16) -> [u8; 2]| {
        format!("{mark}{CLEAN}").encode_utf16().flat_map(order).collect()
    };
    let encoded: [Vec<_>; 2] = [utf16("\u{feff}", u16::to_be_bytes), latin1(CLEAN)];
    encoded.iter().for_each(|bytes| assert_eq!(read(bytes, named).unwrap(), ROWS));
    let unmarked = utf16("", u16::to_le_bytes);
    assert_says(read(&unmarked, named).unwrap_err(), &["table\"", "UTF-16", "--encoding"]);
    assert_eq!(read(&unmarked, |source| named(source).encoding("utf-16le")).unwrap(), ROWS);
    assert_eq!(read(b"n,w\n1,\xc4\xe0\n", |source| source.encoding("windows-1251")).unwrap(), ["1|Да"]);

    let headless = changed(&[("name,day,price,ok", "|1x3 junk")]);
    assert_eq!(read(&headless, |source| source).unwrap(), ROWS);
    assert_eq!(
        read(&headless, |source| named(source).csv(Csv::new().column_names(["name", "day", "price", "ok"])))
            .unwrap(),
        ROWS
    );
    assert_says(
        read(&headless, named).unwrap_err(),
        &["no header", "line 1 above", "no column \"name\"", "--column-names"],
    );
}

#[test]
fn windows_1252_is_detected_wherever_its_letters_are() {
    let late = format!("n,w\n{}2,Müller\n", "1,plain words and nothing else\n".repeat(100_000));
    assert_eq!(
        read(latin1(&late), |source| source).unwrap()[99_999..],
        ["1|plain words and nothing else", "2|Müller"]
    );
    let titled = latin1("Relevé des coûts\n\nannée;coût\n2024;1\u{a0}234,5\n2025;7,5\n");
    assert_eq!(
        read(titled, |source| source.columns(["année", "coût"])).unwrap(),
        ["2024|1234.5", "2025|7.5"]
    );
    assert_eq!(read(b"n,w\n1,\x93it\x92s 5 \x80\x94\n", |source| source).unwrap(), ["1|“it’s 5 €”"]);
    for word in ["£5", "naïve", "±3", "®"] {
        assert_eq!(
            read(latin1(&format!("n,w\n1,{word}\n")), |source| source).unwrap(),
            [format!("1|{word}")]
        );
    }
    assert_eq!(
        read(b"n,w\n1,\x84Spa\xdf\x93\n2,\x93CAF\xc9\x94\n", |source| source).unwrap(),
        ["1|„Spaß“", "2|“CAFÉ”"]
    );
    let json = latin1("{\"größe\": 3, \"ort\": \"Köln\"}\n");
    assert_eq!(read(json, |source| source.columns(["größe", "ort"])).unwrap(), ["3|Köln"]);
}

#[test]
fn naming_windows_1252_on_a_resume_keeps_the_blocks_that_detection_gave() {
    let scratch = Scratch::new();
    let rows: String = (0..40).map(|value| format!("{value},café\n")).collect();
    let source = Source::from(scratch.write("west.csv", latin1(&format!("value,word\n{rows}"))));
    let train = |source: Source, out: &str, steps| {
        let trainer = Witness::default().train(Pipeline::read(source).batch(4)).max_steps(steps);
        bytes(&run(trainer.out(scratch.path(out)).resume(), 2).unwrap().weights)
    };
    train(source.clone(), "parts", 3);
    train(source.clone().encoding("latin1"), "parts", 6);
    assert_eq!(train(source.clone().encoding("windows-1252"), "parts", 10), train(source, "whole", 10));
}

#[test]
fn other_encodings_are_refused_until_they_are_named() {
    let scratch = Scratch::new();
    let cases: [(&str, &[u8], &str, &str); 5] = [
        ("a.csv", b"n,w\n1,\x93\x8c\x8b\x9e\x93\x73\n", "shift_jis", "1|東京都"),
        ("b.jsonl", b"{\"w\": \"\x82\xb1\x82\xf1\x82\xc9\x82\xbf\x82\xcd\"}\n", "shift_jis", "こんにちは"),
        ("c.csv", b"n,w\n1,\xcc\xee\xf1\xea\xe2\xe0\n", "windows-1251", "1|Москва"),
        ("d.csv", b"n\0,\0w\0\n\x001\0,\0x\0\n\0", "utf-16le", "1|x"),
        ("e.csv", b"\0n\0,\0w\0\n\x001\0,\0x\0\n", "utf-16be", "1|x"),
    ];
    for (name, bytes, label, row) in cases {
        let source = Source::from(scratch.write(name, bytes)).skip_bad_rows(9);
        assert_says(rows_of(source.clone()).unwrap_err(), &[name, "--encoding"]);
        assert_eq!(rows_of(source.encoding(label)).unwrap(), [row]);
    }
    assert_eq!(rows_of(scratch.write("stray.csv", "n,w\n1,a\0b\n")).unwrap(), ["1|a\0b"]);
}

#[test]
fn a_damaged_byte_never_garbles_the_rest_of_a_utf8_file() {
    let damaged = |sound: usize| [b"n,w\n", "1,Zoë\n".repeat(sound).as_bytes(), b"2,caf\xe9\n"].concat();
    let skipping = |source: Source| source.skip_bad_rows(1);
    assert_eq!(read(damaged(5000), skipping).unwrap(), ["1|Zoë"; 5000]);
    assert_says(read(damaged(5000), |source| source).unwrap_err(), &["row 5000", "not UTF-8", "--encoding"]);
    // So little text does not settle the encoding.
    assert_says(
        read(damaged(2), skipping).unwrap_err(),
        &["table\"", "UTF-8 with damaged rows", "--encoding"],
    );
    assert_eq!(read(damaged(2), |source| skipping(source).encoding("utf-8")).unwrap(), ["1|Zoë"; 2]);
}

#[test]
fn what_is_ambiguous_or_wrong_is_named_and_an_option_settles_it() {
    let doubts = [
        ("a,b\n1,01/02/2024\n", "--dates day-first", Csv::new().dates(DateOrder::MonthFirst), "1|2024-01-02"),
        ("a,b,c\n1,1.234,\"1,2\"\n", "--decimal", Csv::new().decimal(','), "1|1234|1.2"),
        ("a;b\n1;1.234\n", "--decimal", Csv::new().decimal(','), "1|1234"),
        ("a,b\n1,\"1,234\"\n", "--decimal", Csv::new().decimal(','), "1|1.234"),
        (
            "a,b\n1,gone\n2,3\n3,4\n",
            "line 2, column \"b\" is \"gone\"",
            Csv::new().missing(["gone"]),
            "1|null",
        ),
    ];
    for (text, message, options, first) in doubts {
        assert_says(read(text, |source| source).unwrap_err(), &["table\"", message]);
        assert_eq!(read(text, |source| source.csv(options.clone())).unwrap()[0], first);
        assert_eq!(read(text, |source| source.columns(["a"])).unwrap()[0], "1");
    }
    let dotted = |options: Csv| read("a,b\n1,01.02.2024\n", |source| source.csv(options.clone())).unwrap();
    assert_eq!(dotted(Csv::new()), ["1|2024-02-01"]);
    assert_eq!(dotted(Csv::new().dates(DateOrder::MonthFirst)), ["1|2024-01-02"]);
    let headless = read("1,#DIV/0!\n4,5\n7,8\n", |source| source.csv(Csv::new().column_names(["a", "b"])));
    assert_says(headless.unwrap_err(), &["row 0: line 1, column \"b\""]);
    assert_eq!(read("zip\n007\nA1\n12\n", |source| source.text("zip")).unwrap(), ["007", "A1", "12"]);
    for (text, message) in [
        (format!("{CLEAN}Total,,1227.5,\n"), "row 3: line 5 looks like a row of totals"),
        (format!("{CLEAN}Bo,2024-01-01\n"), "row 3: line 5 has 2 fields and the table 4"),
        (format!("{CLEAN}\"Bo,2024-01-01,1,true\n"), "line 5 has a quote that does not close"),
        (changed(&[("-7", "#DIV/0!")]), "row 2: line 4, column \"price\" is \"#DIV/0!\""),
        ("[{\"a\": 1}".to_owned(), "array does not close"),
        ("[{\"a\": 1}]\n[{\"a\": 2}]".to_owned(), "goes on after a JSON array"),
        ("{\"a\": 1}\n\n{\"a\": 2,}\n".to_owned(), "row 1: line 3 is not a JSON object"),
        ("{\"a\": [1]}\n{\"a\": [2, \"x\"]}\n".to_owned(), "row 1: line 2, column \"a\" has \"x\""),
    ] {
        assert_says(read(&text, |source| source).unwrap_err(), &[message]);
    }
}

#[test]
fn json_lines_come_back_as_serde_wrote_them() {
    let row = (
        prop::option::of(any::<i64>()),
        prop::collection::vec(-1e9..1e9_f64, 1..4),
        "[a-zNaN\"\\\\\n{}é]{0,6}",
        any::<bool>(),
    );
    let config =
        Config { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&prop::collection::vec(row, 1..6), |rows| {
        let line = |(whole, reals, text, flag): &(_, _, _, _)| {
            json!({"a": whole, "b": reals, "c": {"d": text, "e": flag}}).to_string().replacen(
                '{',
                "{\"z\": -Infinity, ",
                1,
            ) + "\r\n"
        };
        let shown = rows.iter().map(|(whole, reals, text, flag)| {
            format!(
                "-inf|{}|{reals:?}|{{d: {text}, e: {flag}}}",
                whole.map_or("null".to_owned(), |whole| whole.to_string())
            )
        });
        prop_assert_eq!(
            read(rows.iter().map(line).collect::<String>(), |source| source).unwrap(),
            shown.collect::<Vec<_>>()
        );
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn lines_and_files_that_may_not_be_what_they_seem_are_named() {
    let scratch = Scratch::new();
    let image = std::fs::read_dir(fixture("folders").join("ant")).unwrap().next().unwrap().unwrap().path();
    for (name, text) in [
        ("stray.csv", "a,b\n"),
        ("blank.csv", "a,b\n1,2\n,\n3,4\n"),
        ("quotes.tsv", "a\tb\n1\t\"hi\n2\tyo\n3\tbye\"\n4\tz\n"),
        ("grown/a.csv", "f1,f2\n1,2\n"),
        ("grown/a.csv.bak", "f1,f2\n1,2\n"),
        ("grown/b.csv", "f1,f2,f3\n3,4,5\n"),
    ] {
        scratch.write(name, text);
    }
    for name in ["loose/3/a.png", "loose/b.png"] {
        scratch.write(name, std::fs::read(&image).unwrap());
    }
    let said = |arguments: &str| {
        let ended = scratch.tool(&format!("inspect {arguments}"));
        ended.stdout + &ended.stderr
    };
    assert_says(said("blank.csv"), &["rows: 2", "no value in any column, which are not rows: 1"]);
    assert_says(said("blank.csv stray.csv"), &["stray.csv\" has no rows, read as CSV"]);
    assert_says(said("quotes.tsv"), &["span what look like rows: 1"]);
    assert_says(said("grown --columns f*"), &["b.csv\": column \"f3\"", "a.csv\" lacks it"]);
    assert_says(said("loose"), &["b.png\" lies beside the folders"]);
    assert_eq!(rows_of(scratch.path("grown")).unwrap(), ["1|2", "3|4"]);
}
