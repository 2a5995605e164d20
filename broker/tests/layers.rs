//! The server's modules import each other in one direction only.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// The modules that `source` names by `crate::one` or `crate::{one, another}`.
fn imports(source: &str) -> BTreeSet<String> {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code: String = code.collect();
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    let name =
        |path: &str| path.trim().chars().take_while(|c| c.is_alphabetic() || *c == '_').collect();
    paths.map(name).collect()
}

#[test]
fn no_module_is_part_of_an_import_cycle() {
    let mut modules = BTreeMap::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        modules.insert(
            path.file_stem().unwrap().to_str().unwrap().to_owned(),
            imports(&source(&path)),
        );
    }
    assert!(modules["server"].contains("broker"), "imports are found");
    while let Some(leaf) = modules.iter().find_map(|(name, used)| {
        used.iter().all(|other| other == name || !modules.contains_key(other)).then(|| name.clone())
    }) {
        modules.remove(&leaf);
    }
    assert!(modules.is_empty(), "these are in a cycle, or use one: {modules:?}");
}
