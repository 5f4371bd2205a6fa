//! The C functions that generated code calls. A source carries only those that it needs.
//!
//! The files in `library/` are lists of templates. Each starts with a line such as
//!
//! ```text
//! //: load_$T; T = i8 u8; on avx512 avx2
//! ```
//!
//! which gives its name, the values that each variable of the name may take, and the targets that it suits.
//! The first that fits is used. `$R` is the register type of `$T`.
//! A value written `key:other` sets `$T` to `key` and `$t` to `other`. A template needs those that it names.

use crate::cpu::{Isa, Target};
use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;

const FILES: [&str; 7] = [
    include_str!("library/vectors.c"),
    include_str!("library/wide.c"),
    include_str!("library/memory.c"),
    include_str!("library/conversions.c"),
    include_str!("library/maths.c"),
    include_str!("library/text.c"),
    include_str!("library/ranks.c"),
];

#[derive(Clone)]
struct Template {
    body: &'static str,
    targets: Vec<&'static str>,
    /// Each variable with its value.
    bindings: Vec<(String, &'static str)>,
}

impl Template {
    fn expand(&self, text: &str) -> String {
        self.bindings.iter().fold(text.to_owned(), |text, (variable, value)| text.replace(variable, value))
    }

    fn bind(&self, variable: &str, value: &'static str) -> Template {
        let (key, other) = value.split_once(':').unwrap_or((value, ""));
        let mut bound = self.clone();
        bound
            .bindings
            .extend([(format!("${variable}"), key), (format!("${}", variable.to_lowercase()), other)]);
        if variable == "T" {
            let register = if ["i8", "u8", "i16", "u16"].contains(&key) { "i32" } else { key };
            bound.bindings.push(("$R".into(), register));
        }
        bound
    }
}

fn templates() -> &'static HashMap<String, Vec<Template>> {
    static TEMPLATES: OnceLock<HashMap<String, Vec<Template>>> = OnceLock::new();
    TEMPLATES.get_or_init(|| {
        let mut by_name: HashMap<String, Vec<Template>> = HashMap::new();
        for (header, body) in
            FILES.iter().flat_map(|file| file.split("//: ").skip(1)).filter_map(|it| it.split_once('\n'))
        {
            let clauses = Vec::from_iter(header.split(';').map(str::trim));
            let targets = clauses
                .iter()
                .filter_map(|clause| clause.strip_prefix("on "))
                .flat_map(str::split_whitespace);
            let mut all =
                vec![Template { body: body.trim_end(), targets: targets.collect(), bindings: Vec::new() }];
            for (variable, values) in clauses.iter().filter_map(|clause| clause.split_once(" = ")) {
                all = all
                    .iter()
                    .flat_map(|it| values.split_whitespace().map(|value| it.bind(variable, value)))
                    .collect();
            }
            all.into_iter().for_each(|it| by_name.entry(it.expand(clauses[0])).or_default().push(it));
        }
        by_name
    })
}

pub fn listed(numbers: impl IntoIterator<Item = u64>) -> String {
    Vec::from_iter(numbers.into_iter().map(|number| number.to_string())).join(", ")
}

pub struct Library {
    isa: Isa,
    features: Vec<&'static str>,
    included: HashSet<String>,
    text: String,
}

impl Library {
    pub fn new(target: &Target) -> Library {
        let features = [target.isa.name()]
            .into_iter()
            .chain((target.isa == Isa::Avx512 && target.int8_dot).then_some("vnni"));
        let text = format!("#define LANES {}\n", target.isa.lanes());
        let mut library =
            Library { isa: target.isa, features: features.collect(), included: HashSet::new(), text };
        library.require("PRELUDE");
        library
    }

    /// Includes a definition after those that it needs, and gives its name back.
    pub fn require(&mut self, name: &str) -> String {
        if self.included.insert(name.to_owned()) {
            let fits = |it: &&Template| {
                it.targets.is_empty() || it.targets.iter().any(|target| self.features.contains(target))
            };
            let template = templates().get(name).and_then(|all| all.iter().find(fits));
            let template =
                template.unwrap_or_else(|| panic!("the C library has no {name} for {}", self.isa.name()));
            let body = self.with_lane_lists(template.expand(template.body));
            let code = body.lines().map(|line| line.split("//").next().unwrap_or_default());
            for word in code.flat_map(|line| line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')) {
                if templates().contains_key(word) {
                    self.require(word);
                }
            }
            self.text.extend(["\n", &body, "\n"]);
        }
        name.to_owned()
    }

    /// Spells out the orders of lanes. `$LOW` and `$HIGH` interleave one half of two vectors.
    fn with_lane_lists(&self, text: String) -> String {
        let lanes = self.isa.lanes();
        let list = |of: &dyn Fn(u64) -> u64| listed((0..lanes).map(of));
        if !text.contains('$') {
            return text;
        }
        (text.replace("$IOTA", &list(&|lane| lane)))
            .replace("$HALF_IOTA", &listed(0..lanes / 2))
            .replace("$EACH", &format!("lane({})", list(&|lane| lane).replace(", ", "), lane(")))
            .replace("$EVEN", &list(&|lane| 2 * lane))
            .replace("$BACKWARD", &list(&|lane| lanes - 1 - lane))
            .replace("$ALTERNATE", &list(&|lane| 2 * lane + u64::from(2 * lane >= lanes)))
            .replace("$LOW", &list(&|lane| lane / 2 + lane % 2 * lanes))
            .replace("$HIGH", &list(&|lane| (lanes + lane) / 2 + lane % 2 * lanes))
    }

    pub fn finish(self) -> String {
        self.text
    }
}
