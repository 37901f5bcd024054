fn main() -> std::process::ExitCode {
    kvdock_dpu::run(std::env::args_os()).into()
}
