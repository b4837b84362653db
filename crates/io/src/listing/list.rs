//! Lists all paths of a source, and leaves out what is no data.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use epochflow_core::error::without_secrets;

use super::companions::{self, FileGroup};
use super::file::{FoundBy, ListedFile};
use super::local::{self, LocalLister};
use super::{folder_records, names, strays};
use crate::columns::is_pattern;
use crate::options::ListOptions;
use crate::storage::Spill;
use crate::{Error, Result};

#[derive(Default)]
pub struct Listing {
    pub groups: Vec<FileGroup>,
    /// Warnings about files that the user might not expect to be read or left out.
    pub warnings: Vec<String>,
    /// The version that was listed of each Delta table, by the table's id.
    pub table_versions: BTreeMap<String, u64>,
}

/// Lists paths of any kind.
struct Lister<'a> {
    #[cfg_attr(not(feature = "delta"), allow(dead_code))]
    options: &'a ListOptions,
    disk: LocalLister,
    #[cfg(feature = "object-stores")]
    stores: crate::storage::Stores<'a>,
}

impl Lister<'_> {
    fn list(&mut self, path: &Path) -> Result<Vec<ListedFile>> {
        let Some(url) = url(path) else { return self.disk.list(path) };
        let shown = format!("{:?}", without_secrets(url));
        #[cfg(feature = "object-stores")]
        return super::remote::list(&mut self.stores, url).map_err(|error| error.within(shown));
        #[cfg(not(feature = "object-stores"))]
        Err(Error::settings(format!("{shown} needs the object-stores feature of epochflow")))
    }

    #[cfg(feature = "delta")]
    fn add_delta_table(
        &self,
        path: &Path,
        version: Option<u64>,
        found: Vec<ListedFile>,
        listing: &mut Listing,
    ) -> Result<()> {
        let table = match url(path) {
            Some(url) => {
                super::delta::Table::remote(self.stores.new_store(super::remote::split_origin(url).0)?, url)
            }
            None => super::delta::Table::local(local::without_scheme(path)),
        }?;
        let snapshot = table.snapshot(version, &self.options.table_versions)?;
        listing.table_versions.insert(snapshot.table_id(), snapshot.version());
        listing.groups.extend(snapshot.files(found)?);
        Ok(())
    }

    #[cfg(not(feature = "delta"))]
    fn add_delta_table(&self, _: &Path, _: Option<u64>, _: Vec<ListedFile>, _: &mut Listing) -> Result<()> {
        Err(crate::errors::needs_feature("a Delta table", "delta"))
    }
}

impl Listing {
    #[cfg_attr(not(feature = "object-stores"), allow(unused_variables))]
    pub fn new(paths: &[PathBuf], options: &ListOptions, spill: &Spill) -> Result<Self> {
        let mut listing = Self::default();
        let mut files = Vec::new();
        let mut hidden = Vec::new();
        let mut lister = Lister {
            options,
            disk: LocalLister::new(options.follows),
            #[cfg(feature = "object-stores")]
            stores: crate::storage::Stores::new(&options.store_options, spill),
        };
        for given in paths {
            let shown = format!("{:?}", without_secrets(&given.to_string_lossy()));
            let (path, version) = without_version(given);
            let mut found = lister.list(path)?;
            if found.iter().any(is_in_delta_log) {
                lister
                    .add_delta_table(path, version, found, &mut listing)
                    .map_err(|error| error.within(&shown))?;
                continue;
            } else if version.is_some() {
                return Err(Error::data(format!(
                    "{shown} names a version, but is no Delta table; check the path"
                )));
            }
            let stores = companions::take_zarr_stores(&mut found);
            hidden.extend(strays::take_hidden(&mut found, path, options));
            listing.warnings.extend(strays::leave_out_notes(&mut found, options));
            if !options.reads_documents && !options.as_first_release {
                listing.warnings.extend(strays::leave_out_sidecars(&mut found));
            }
            if found.is_empty() && stores.is_empty() && !(options.follows && paths.len() > 1) {
                let why = strays::hidden_data_warning(&hidden).unwrap_or_else(|| "check the path".to_owned());
                return Err(Error::data(format!("{shown} holds no data files; {why}")));
            }
            strays::check_image_depths(&found)?;
            files.extend(found);
            listing.groups.extend(stores);
        }
        let by_path =
            |left: &ListedFile, right: &ListedFile| Path::new(&*left.path).cmp(Path::new(&*right.path));
        files.sort_by(by_path);
        let mut seen = BTreeSet::new();
        files.retain(|file| seen.insert(file.identity));
        listing.groups.retain(|group| seen.insert(group.first().identity));
        hidden.retain(|file| file.found_by == FoundBy::Neighbour || !seen.contains(&file.identity));
        drop(seen);

        listing.warnings.extend(folder_records::apply(&mut files, &hidden, !options.as_first_release)?);
        if !options.as_first_release {
            listing.warnings.extend(strays::leave_out_packed_copies(&mut files));
        }
        let of_rows = [
            lister.disk.warning(),
            strays::mixed_splits_warning(files.iter().chain(listing.groups.iter().map(FileGroup::first))),
            strays::hidden_data_warning(&hidden),
        ];
        listing.warnings.splice(..0, of_rows.into_iter().flatten());
        let tables = std::mem::replace(&mut listing.groups, companions::group(files));
        if !tables.is_empty() {
            listing.groups.extend(tables);
            listing.groups.sort_by(|left, right| by_path(left.first(), right.first()));
        }
        Ok(listing)
    }
}

fn is_in_delta_log(file: &ListedFile) -> bool {
    file.found_by == FoundBy::Directory && file.relative().split('/').next() == Some(names::DELTA_LOG)
}

/// Splits off a Delta table's version, as in `table@v3`.
fn without_version(path: &Path) -> (&Path, Option<u64>) {
    let parts = path.to_str().and_then(|text| text.rsplit_once("@v")).filter(|_| !path.exists());
    match parts.map(|(table, version)| (table, version.parse())) {
        Some((table, Ok(version))) => (Path::new(table), Some(version)),
        _ => (path, None),
    }
}

/// Looks quickly for a mistyped path, before the processes wait for one another.
pub fn check_paths(paths: &[PathBuf]) -> Result<()> {
    let local = paths.iter().filter(|path| url(path).is_none());
    local.map(|path| without_version(local::without_scheme(path)).0).try_for_each(|path| {
        match std::fs::metadata(path) {
            Err(cause) if !is_pattern(&path.to_string_lossy()) => Err(Error::file("read", path, cause)),
            _ => Ok(()),
        }
    })
}

fn url(path: &Path) -> Option<&str> {
    let text = path.to_str()?;
    let (scheme, _) = text.split_once("://")?;
    let is_url =
        scheme != "file" && !scheme.is_empty() && scheme.chars().all(|one| one.is_ascii_alphanumeric());
    is_url.then_some(text)
}
