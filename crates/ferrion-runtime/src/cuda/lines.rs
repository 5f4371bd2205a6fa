//! Attributes generated CUDA to the user's own lines, for Nsight and the debuggers.

use ferrion_codegen::gpu::Compiled;
use ferrion_ir::Location;

/// The source with a `#line` directive before each line that follows a quoted one of the user's.
pub fn with_directives(compiled: &Compiled) -> String {
    let (mut source, mut directive) = (String::new(), String::new());
    for line in compiled.source.lines() {
        match quoted_location(compiled, line) {
            Some(at) => directive = format!("#line {} \"{}\"\n", at.line, file_name(&at.file)),
            None => source.extend([&directive, line, "\n"]),
        }
    }
    source
}

/// The printer quotes a line as `// 12: text`, in ASCII. The text tells apart equal numbers in two files.
fn quoted_location<'a>(compiled: &'a Compiled, line: &str) -> Option<&'a Location> {
    let (number, text) = line.trim_start().strip_prefix("// ")?.split_once(':')?;
    let number: u32 = number.parse().ok()?;
    let letters = |text: &str| text.chars().filter(char::is_ascii_alphanumeric).collect::<String>();
    compiled.program.locations.values().find(|at| at.line == number && letters(&at.text) == letters(text))
}

fn file_name(path: &str) -> String {
    path.chars().map(|c| if c.is_control() || "\"\\?".contains(c) { '_' } else { c }).collect()
}
