//! Text and numbers as markup. Whatever a run or a user has named goes through [`text`].

use crate::error::printable;

/// Escapes text for an element or a quoted attribute. The result stays on one line.
pub(super) fn text(raw: &str) -> String {
    let mut markup = String::with_capacity(raw.len());
    for character in printable(raw).chars() {
        match character {
            '&' => markup.push_str("&amp;"),
            '<' => markup.push_str("&lt;"),
            '>' => markup.push_str("&gt;"),
            '"' => markup.push_str("&quot;"),
            '\'' => markup.push_str("&#39;"),
            // These break the line, or turn the direction of what follows.
            '\n'
            | '\u{61c}'
            | '\u{200e}'
            | '\u{200f}'
            | '\u{2028}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}' => {
                markup.extend(character.escape_default());
            }
            _ => markup.push(character),
        }
    }
    markup
}

/// Formats a count with commas between the thousands.
pub(super) fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

pub(super) fn counted(number: u64, noun: &str) -> String {
    crate::wording::counted(count(number), noun)
}

/// Formats a number to four significant digits or more.
pub(super) fn number(value: f64) -> String {
    match value.abs() {
        size if !size.is_finite() => "not finite".to_owned(),
        0.0 => "0".to_owned(),
        size @ 1e-3..1e3 => format!("{value:.*}", (3.0 - size.log10().floor()) as usize),
        size @ 1e3..1e12 => format!("{}{}", if value < 0.0 { "-" } else { "" }, count(size.round() as u64)),
        _ => format!("{value:.3e}"),
    }
}

pub(super) fn span(first: u64, last: u64) -> String {
    if first == last { first.to_string() } else { format!("{first}–{last}") }
}

/// Makes a table of cells that are markup. A row's first cell is its heading. A wide table scrolls sideways.
pub(super) fn table(
    class: &str,
    headings: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut markup = format!("<div class='scroll' tabindex='0'><table class='{class}'><thead><tr>");
    markup.extend(headings.iter().map(|heading| format!("<th scope='col'>{}</th>", heading.as_ref())));
    markup += "</tr></thead><tbody>\n";
    for row in rows {
        markup += &format!("<tr><th scope='row'>{}</th>", row[0]);
        markup.extend(row[1..].iter().map(|cell| format!("<td>{cell}</td>")));
        markup += "</tr>\n";
    }
    markup + "</tbody></table></div>\n"
}

pub(super) fn details(summary: &str, is_open: bool, body: &str) -> String {
    format!("<details{}><summary>{summary}</summary>\n{body}</details>\n", if is_open { " open" } else { "" })
}

pub(super) fn note(markup: &str) -> String {
    format!("<p class='note'>{markup}</p>\n")
}

/// Makes a coloured label, whose `kind` is `good`, `open` or `bad`.
pub(super) fn badge(kind: &str, word: &str) -> String {
    format!("<span class='badge {kind}'>{word}</span>")
}
