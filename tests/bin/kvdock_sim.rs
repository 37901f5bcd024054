fn main() -> std::process::ExitCode {
    kvdock_sim::run(std::env::args_os()).into()
}
