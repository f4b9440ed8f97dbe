"""The package works away from the checkout and its environment: tools/dev test-package."""

import os
import unittest
from pathlib import Path

import readme_examples
from package_support import CMAKE, FROM_C, ROOT, WithThePackage, run

RUNNING_SUM = "dx: 6 5 3 15 11 6\ny: 1 3 6 4 9 15\n"


class Package(WithThePackage):
    def test_it_needs_nothing_of_the_checkout_or_its_environment(self):
        self.assertEqual(set(os.listdir(self.prefix)), {"bin", "include", "lib", "share"})
        self.assertEqual([p.name for p in (self.prefix / "include").iterdir()], ["plait"])
        loaded = run("ldd", self.prefix / "bin/plait", self.prefix / "lib/libplait.so")
        for line in loaded.splitlines():
            if "=>" in line:
                self.assertRegex(line, f"=> ({self.prefix}|(/usr)?/lib)")
        printed = run(self.prefix / "bin/plait", "run", ROOT / "examples/contrastive.json")
        self.assertIn("0.98853", printed)

    def test_it_has_the_optional_parts(self):
        def field(number, *parts):
            body = b"".join(parts)
            return bytes([number << 3 | 2, len(body)]) + body

        three_floats = field(2, field(1, b"\x08\x01", field(2, field(1, b"\x08\x03"))))
        node = field(1, field(1, b"x"), field(2, b"y"), field(4, b"Relu"))
        ports = field(11, field(1, b"x"), three_floats) + field(12, field(1, b"y"), three_floats)
        model = self.scratch / "relu.onnx"
        model.write_bytes(b"\x08\x08" + field(7, node, ports) + field(8, b"\x10\x12"))
        self.assertRegex(
            run(self.prefix / "bin/plait", "run", model, "--random", "0"), r"y +f32\[3\]"
        )
        self.assertIn("libmpi.so", run("objdump", "-p", self.prefix / "lib/libplait-mpi.so"))

    def test_the_library_has_a_soname_and_exports_only_its_own_names(self):
        library = self.prefix / "lib/libplait.so"
        self.assertRegex(run("objdump", "-p", library), r"SONAME +libplait\.so\.0\n")
        names = run("nm", "-D", "--defined-only", "--format=just-symbols", library).split()
        self.assertIn("plait_run_bind", names)
        for name in names:
            self.assertRegex(name, "^(plait_|_Z(N[KOR]?|T[ISV]N)5plait)")
            self.assertNotRegex(name, "^_Z[A-Z]+5plait8internal(6Engine|10RunContext|3cpu|4onnx)")

    def test_what_it_bundles_comes_with_its_license(self):
        licenses = self.prefix / "share/licenses"
        for name, words in {
            "libabseil": "Apache License",
            "libhwy": "Apache License",
            "libprotobuf": "Google Inc.",
            "libstdcxx": "RUNTIME LIBRARY EXCEPTION",
            "libboost-headers": "Boost Software License",
        }.items():
            self.assertIn(words, "".join(file.read_text() for file in (licenses / name).iterdir()))
        self.assertEqual((licenses / "cuda-cudart").exists(), self.has_cuda)

    def test_cmake_builds_the_examples(self):
        build = self.scratch / "cmake"
        run(CMAKE, "-S", ".", "-B", build, f"-DCMAKE_PREFIX_PATH={self.prefix}")
        run(CMAKE, "--build", build, "--parallel", "2")
        self.assertEqual(run(build / "from_c"), FROM_C)
        # Each step halves the error, which starts at 8.
        for losses in ("64\n16\n", "4\n1\n"):
            self.assertEqual(run(build / "resume", self.scratch / "checkpoint"), losses)
        self.assertEqual(run(build / "service"), "1000 right answers\n")
        self.assertEqual(run(build / "custom_operator"), RUNNING_SUM)

    def test_pkg_config_serves_both_apis(self):
        program = self.scratch / "program"
        strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
        run("cc", *strict, "from_c.c", "-o", program, *self.flags("plait-c"))
        self.assertEqual(run(program), FROM_C)
        source = readme_examples.write_program(self.scratch)
        run("c++", "-std=c++20", source, "-o", program, *self.flags("plait"))
        self.assertEqual(run(program), readme_examples.PRINTED)

    def test_a_host_with_the_systems_cpp_runtime_can_load_it_late(self):
        source = self.scratch / "host.cc"
        source.write_text("""
            #include <dlfcn.h>
            #include <iostream>
            int main(int, char** argv) {
              void* plait = dlopen(argv[1], RTLD_NOW);
              auto open = (void* (*)(const char*, void*, void**))dlsym(plait, "plait_session_open");
              auto say = (const char* (*)(void*))dlsym(plait, "plait_status_message");
              void* session;
              std::cout << say(open("scores.json", nullptr, &session)) << 1.5
                        << say(open("from_c.c", nullptr, &session));
            }""")
        run("c++", source, "-o", self.scratch / "host", "-ldl")
        printed = run(self.scratch / "host", self.prefix / "lib/libplait.so")
        self.assertRegex(printed, r"^1\.5from_c\.c: .*line")

    def test_a_host_with_another_abseil_can_use_the_c_api(self):
        source = self.scratch / "other.cc"
        source.write_text("""
            #include <absl/status/status.h>
            #include <absl/strings/str_cat.h>
            #include <plait/c_api.h>
            #include <iostream>
            int main() {
              plait_session* session = nullptr;
              plait_status* status = plait_session_open("from_c.c", nullptr, &session);
              std::cout << absl::NotFoundError(
                  absl::StrCat(ABSL_LTS_RELEASE_VERSION, " ", plait_status_message(status)));
              plait_status_free(status);
              char* arguments[] = {nullptr};
              extern int from_c(int, char**) asm("from_c");
              std::cout << std::endl;
              return from_c(0, arguments);
            }""")
        program, example = self.scratch / "other", self.scratch / "from_c.o"
        cflags = self.flags("plait-c", ["--cflags"])
        run("cc", "-c", "-Dmain=from_c", "from_c.c", "-o", example, *cflags)
        other = Path(os.environ["PLAIT_OTHER_ABSEIL"])
        lib = other / "lib"
        abseil = [f"-I{other}/include", f"-Wl,-rpath,{lib}"]
        abseil += [lib / f"libabsl_{name}.so" for name in ("status", "strings")]
        run("c++", "-std=c++17", source, example, "-o", program, *abseil, *self.flags("plait-c"))

        loaded = run("ldd", program).split()
        self.assertEqual(sum(name.startswith("libabsl_status.so") for name in loaded), 2)
        failure, printed = run(program).split("\n", 1)
        self.assertRegex(failure, r"^NOT_FOUND: 202[23]\d+ from_c\.c: .*line")
        self.assertEqual(printed, FROM_C)

    def test_an_operator_from_outside_can_have_a_cuda_kernel(self):
        if not self.has_cuda:
            self.skipTest("the package has no CUDA")
        cuda = Path(os.environ["CUDA_HOME"])
        program, kernel = self.scratch / "with_cuda", self.scratch / "running_sum.o"
        nvcc = [cuda / "bin/nvcc", "-std=c++20", "--expt-relaxed-constexpr", "-arch=sm_80"]
        run(*nvcc, *self.flags("plait", ["--cflags"]), "-c", "running_sum.cu", "-o", kernel)
        cudart = [f"-L{cuda}/lib64", f"-L{cuda}/lib", "-lcudart_static"]
        sources = ["-DRUNNING_SUM_CUDA", "custom_operator.cc", kernel]
        run("c++", "-std=c++20", *sources, "-o", program, *self.flags("plait"), *cudart)
        self.assertIn("SumRows", run("nm", program))
        self.assertEqual(run(program), RUNNING_SUM)
        if "cuda:0" in run(self.prefix / "bin/plait", "devices"):
            self.assertEqual(run(program, "cuda:0"), RUNNING_SUM)


if __name__ == "__main__":
    unittest.main()
