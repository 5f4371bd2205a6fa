//! The only ways in which users' text (names, source lines, printed strings) gets into C or CUDA C++.

const LONGEST_STEM: usize = 48;

/// The words of C and C++, and what their compilers, CUDA's included, declare without being asked.
const RESERVED: &str = "alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char \
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue \
    decltype default delete do double dynamic_cast else enum errno explicit export extern false float for \
    friend goto if inline int long main mutable namespace new noexcept not not_eq nullptr offsetof operator or \
    or_eq private protected public register reinterpret_cast requires restrict return short signed sizeof \
    static static_assert static_cast std struct switch template this thread_local throw true try typedef typeid \
    typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq \
    linux unix alloca atexit isfinite isnormal signbit uint ulong ushort dim half max min umax umin norm rnorm \
    normcdf normcdfinv erfinv erfcinv erfcx rcbrt rhypot rsqrt sinpi cospi sincospi fdivide saturate \
    uchar longlong ulonglong blockDim blockIdx gridDim threadIdx warpSize";

/// As much of `name` as an identifier takes. It starts with a letter, and a suffix must follow.
fn stem(name: &str) -> String {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = Vec::from_iter(words).join("_");
    stem.truncate(LONGEST_STEM);
    let prefix = if stem.starts_with(|c: char| c.is_ascii_alphabetic()) { "" } else { "v" };
    format!("{prefix}{}", stem.trim_end_matches('_'))
}

/// An identifier that recalls `name`. `tag` is a number, perhaps after a letter other than `f`, `i`, `u` or `x`,
/// and sets it apart from all others. No keyword or function of ours ends so, and macros are in capitals.
pub fn identifier(name: &str, tag: impl std::fmt::Display) -> String {
    format!("{}_{tag}", stem(name).to_ascii_lowercase())
}

/// The symbol of a kernel's entry, which profilers show.
pub fn entry(name: &str) -> String {
    format!("{}_kernel", stem(name))
}

/// Whether a function that is defined next to `source` can have just this name, as far as the languages go.
/// Whether the C library has it is for the caller to ask.
pub fn is_free(name: &str, source: &str) -> bool {
    let is_part = |c: char| c.is_ascii_alphanumeric() || c == '_';
    // `float4` and `rsqrtf` go with `float` and `rsqrt`.
    let family = name.strip_suffix(['1', '2', '3', '4', 'f']).unwrap_or(name);
    let code = source.lines().map(|line| line.split("//").next().unwrap_or_default());
    let mut words = code.flat_map(|line| line.split('"').step_by(2)).flat_map(|it| it.split(|c| !is_part(c)));
    name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(is_part)
        && !name.ends_with("_t")
        && !RESERVED.split(' ').any(|word| word == name || word == family)
        && !words.any(|word| word == name)
}

/// `text` for a comment of either kind. It cannot end the comment, open another, or draw the next line in, as a
/// backslash or the trigraph `??/` would.
pub fn comment(text: &str) -> String {
    let mut plain = String::new();
    for c in text.chars().map(|c| if c == '\\' || !(' '..='~').contains(&c) { ' ' } else { c }) {
        if matches!((plain.chars().next_back(), c), (Some('?'), '?') | (Some('*'), '/') | (Some('/'), '*')) {
            plain.push(' ');
        }
        plain.push(c);
    }
    plain.trim().to_owned()
}

/// What stands between the quotes of a string literal with the bytes of `text`.
pub fn escaped(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'\n' => "\\n".to_owned(),
        b' '..=b'~' if !b"\"\\?".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    text.bytes().map(escape).collect()
}

/// The same where `%` is special and a zero byte would end the text: for `printf` and `asm`.
pub fn escaped_format(text: &str) -> String {
    escaped(&text.replace('%', "%%").replace('\0', " "))
}

pub fn string_literal(text: &str) -> String {
    format!("\"{}\"", escaped(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_gives_an_identifier() {
        assert_eq!(identifier("x[0].größe */", 3), "x_0_gr_e_3");
        assert_eq!(identifier("M_PI", 2), "m_pi_2");
        assert_eq!(identifier("9", "t1"), "v9_t1");
        assert_eq!(entry("<lambda>"), "lambda_kernel");
    }

    #[test]
    fn a_public_name_keeps_clear_of_the_language_and_the_source() {
        let source = "// softmax\nstatic void transpose(void) { puts(\"add\"); }";
        assert!(["softmax", "add", "layer_norm"].iter().all(|name| is_free(name, source)));
        assert!(
            !["transpose", "new", "float4", "size_t", "_x", "größe"].iter().any(|name| is_free(name, source))
        );
    }

    #[test]
    fn comments_and_literals_end_where_they_should() {
        assert_eq!(comment("a = b + \\ \r\n"), "a = b +");
        assert_eq!(comment("what???/"), "what? ? ?/");
        assert_eq!(comment("a\n/*/"), "a / * /");
        assert_eq!(string_literal("\"??/é1\n"), r#""\042\077\077/\303\2511\n""#);
        assert_eq!(escaped_format("5%\0"), "5%% ");
    }
}
