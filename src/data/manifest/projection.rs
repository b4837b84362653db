//! Finds the columns that all files have in common, their types, and where each file has them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use epochflow_io::columns::{self, Finder, NameSet};
use epochflow_io::limits::{COLUMNS, NESTING};
use epochflow_io::schema::{canonical, depth, widen};

use super::opening::OpenFile;
use super::path_columns::PathSchema;
use crate::data::source::Source;
use crate::{Error, Result};

/// Where the common columns are in one file.
pub(super) struct Projection {
    /// The stored columns to read, in ascending order.
    pub(super) stored: Vec<usize>,
    /// Where each common column comes from.
    pub(super) inputs: Vec<ColumnInput>,
}

pub(super) enum ColumnInput {
    /// An index into [`Projection::stored`].
    Stored(usize),
    /// The name of a column that the file's path gives.
    Path(String),
    /// All of the file's rows leave the column out.
    Absent,
}

impl Projection {
    /// `found` are the common columns in `schema`, whose first `stored_count` columns are stored in the file.
    fn new(schema: &Schema, stored_count: usize, found: &[Option<usize>]) -> Self {
        let mut stored: Vec<_> = found.iter().flatten().copied().filter(|&at| at < stored_count).collect();
        stored.sort_unstable();
        stored.dedup();
        let input = |at: &Option<usize>| match at.map(|at| stored.binary_search(&at).map_err(|_| at)) {
            Some(Ok(index)) => ColumnInput::Stored(index),
            Some(Err(at)) => ColumnInput::Path(schema.field(at).name().clone()),
            None => ColumnInput::Absent,
        };
        Self { inputs: found.iter().map(input).collect(), stored }
    }
}

/// A wanted column, in a type that holds its values in the files so far.
struct CommonColumn<'a> {
    name: String,
    data_type: DataType,
    /// The path of the file that last widened the type.
    widened_by: &'a str,
}

impl<'a> CommonColumn<'a> {
    /// Widens the type to hold `own`, the column's type in the file at `path`.
    fn widen(&mut self, own: &DataType, path: &'a str, [as_text, as_code]: &[NameSet; 2]) -> Result<()> {
        let Self { name, data_type, widened_by } = &*self;
        let refuse = |problem: String| Error::data(format!("{path:?}: column {name:?} {problem}"));
        if depth(own) > NESTING {
            return Err(refuse(format!("has over {NESTING} levels; leave it out")));
        }
        let own = match canonical(own) {
            own if !own.is_nested()
                && (as_text.contains(name) || (as_code.contains(name) && own.is_integer())) =>
            {
                DataType::Utf8
            }
            own => own,
        };
        let wider = widen(data_type, &own).ok_or_else(|| {
            refuse(format!(
                "is {own}, but {data_type} in {widened_by:?}; write them with one type, or name it in --text"
            ))
        })?;
        if wider != self.data_type {
            self.data_type = wider;
            self.widened_by = path;
        }
        Ok(())
    }
}

/// Returns the wanted columns, in the order of the training data's first file, and each file's projection.
pub(super) fn common_columns(
    files: &[&OpenFile],
    source: &Source,
    path_schema: &PathSchema,
) -> Result<(Vec<Field>, Vec<Arc<Projection>>)> {
    let Some(first) = files.first() else { return Ok(Default::default()) };
    let leading = leading_schema(files, source, path_schema);
    let names = wanted_names(&leading, source).map_err(|error| first.explain(error))?;
    if names.len() > COLUMNS {
        let problem = format!(
            "{} columns are past the limit of {COLUMNS}; read fewer, or write them as a list",
            names.len()
        );
        return Err(first.explain(Error::data(problem)));
    }
    let in_first = Finder::new(&leading);
    let wanted = NameSet::new(source.columns.as_deref().unwrap_or_default());
    let as_text = [NameSet::new(&source.text), NameSet::new(&source.all_code_columns())];
    let mut common: Vec<_> = names
        .into_iter()
        .map(|name| CommonColumn { name, data_type: DataType::Null, widened_by: &first.path })
        .collect();
    let mut projections = Vec::<Arc<Projection>>::new();
    let mut last = None::<(SchemaRef, usize)>;
    for file in files {
        let schema = file.schema(path_schema);
        let stored_count = file.fragment.schema().fields().len();
        if last.as_ref().is_some_and(|last| (last.0.fields(), last.1) == (schema.fields(), stored_count)) {
            projections.push(projections[projections.len() - 1].clone());
            continue;
        }
        let finder = Finder::new(&schema);
        let may_lack = file.fragment.has_optional_columns()
            && common.iter().any(|column| matches!(finder.find(&column.name), Ok(Some(_))));
        let find = |CommonColumn { name, .. }: &CommonColumn| {
            let found = finder.find(name)?;
            if found.is_some() || may_lack { Ok(found) } else { Err(columns::missing(&schema, name)) }
        };
        let found =
            common.iter().map(find).collect::<Result<Vec<_>>>().map_err(|error| file.explain(error))?;
        let mut names = schema.fields().iter().map(|field| field.name());
        if let Some(extra) =
            names.find(|name| wanted.contains(name) && matches!(in_first.find(name), Ok(None)))
        {
            return Err(Error::data(format!(
                "{:?}: column {extra:?} is asked for by a pattern, and {:?} lacks it; name the columns that all files have",
                file.path, first.path
            )));
        }
        for (column, at) in common.iter_mut().zip(&found).filter_map(|(column, at)| Some((column, (*at)?))) {
            column.widen(schema.field(at).data_type(), &file.path, &as_text)?;
        }
        projections.push(Arc::new(Projection::new(&schema, stored_count, &found)));
        last = Some((schema, stored_count));
    }
    let fields = common.into_iter().map(|column| Field::new(column.name, column.data_type, true));
    Ok((fields.collect(), projections))
}

/// Returns the first file's columns. If its rows may leave columns out, those that later files of that kind have come too.
fn leading_schema(files: &[&OpenFile], source: &Source, path_schema: &PathSchema) -> SchemaRef {
    let first = files[0].schema(path_schema);
    if !files[0].fragment.has_optional_columns() || source.as_first_release() {
        return first;
    }
    let plain = |name: &str| columns::folded(name).collect::<String>();
    let mut known: HashSet<_> = first.fields().iter().map(|field| plain(field.name())).collect();
    let mut fields = first.fields().to_vec();
    for file in files[1..].iter().filter(|file| file.fragment.has_optional_columns()) {
        let own = file.fragment.schema();
        // A file with no key in common is not of this table, and is refused for the columns that it lacks.
        if own.fields().iter().any(|field| known.contains(&plain(field.name()))) {
            fields.extend(own.fields().iter().filter(|field| known.insert(plain(field.name()))).cloned());
        }
    }
    let trained =
        source.training_schema.columns.iter().filter(|_| source.held_out && !source.may_lack_columns);
    let absent = trained.filter(|name| source.columns.is_some() && known.insert(plain(name)));
    fields.extend(absent.map(|name| Arc::new(Field::new(name, DataType::Null, true))));
    Arc::new(Schema::new(fields))
}

/// Returns the names of the wanted columns. One that is asked for by name takes that spelling.
fn wanted_names(first: &Schema, source: &Source) -> Result<Vec<String>> {
    let finder = Finder::new(first);
    let mut chosen = match &source.columns {
        Some(wanted) => {
            let select = |one: &String| finder.select_present(one, source.may_lack_columns);
            wanted.iter().map(select).collect::<Result<Vec<_>>>()?.concat()
        }
        None => (0..first.fields().len()).collect(),
    };
    if chosen.is_empty() {
        let absent = source.columns.iter().flatten().next().map(|wanted| columns::missing(first, wanted));
        return Err(absent.unwrap_or_else(|| Error::settings("no column is chosen; name at least one")));
    }
    chosen.sort_unstable();
    chosen.dedup();
    // A pattern takes its columns in order, so a model must find them in the one that it was trained on.
    let plain = |name: &str| columns::folded(name).collect::<String>();
    let trained = || source.training_schema.columns.iter();
    let exact: HashMap<_, _> = trained().zip(0..).collect();
    let loose: HashMap<_, _> = trained().map(|name| plain(name)).zip(0..).collect();
    let position = |name: &String| exact.get(name).or_else(|| loose.get(&plain(name))).copied();
    chosen.sort_by_cached_key(|&at| position(first.field(at).name()).unwrap_or(usize::MAX));
    let mut names: HashMap<_, _> = chosen.iter().map(|&at| (at, &first.field(at).name()[..])).collect();
    for name in source.columns.iter().flatten().flat_map(|one| one.split(',')).map(str::trim) {
        if let Some(spelling) = finder.find(name)?.and_then(|at| names.get_mut(&at)) {
            *spelling = name;
        }
    }
    Ok(chosen.iter().map(|at| names[at].to_owned()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_differ_only_in_case_keep_their_trained_places() {
        let file = Schema::new(["a", "X", "A"].map(|name| Field::new(name, DataType::Int64, true)).to_vec());
        let mut source = Source::from("any");
        source.training_schema.columns = ["A", "x", "a"].map(String::from).into();
        assert_eq!(wanted_names(&file, &source).unwrap(), ["A", "X", "a"]);
    }
}
