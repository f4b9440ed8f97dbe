cmake_minimum_required(VERSION 3.20)
project(plait_examples C CXX)

find_package(Plait 0.1 REQUIRED)

foreach(example from_c resume)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} Plait::c)
endforeach()

foreach(example custom_operator service)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} Plait::plait)
endforeach()
